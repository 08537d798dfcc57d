#include "group/failure.h"

#include <algorithm>
#include <iomanip>
#include <iterator>
#include <sstream>
#include <utility>

#include "base/text.h"

namespace stretto::detail {

Failure Failure::of_call(ErrorKind kind, std::vector<int> ranks, const std::string& call,
                         std::string_view reason) {
  return {kind, std::move(ranks), call, cat(call, ": ", reason)};
}

// The ranks are a string with a 0 or a 1 for each rank, which bounds its length by the group's
// size.
std::string Failure::encode() const {
  std::string at_fault(ranks.empty() ? 1 : std::ranges::max(ranks) + 1, '0');
  for (const int rank : ranks) at_fault[rank] = '1';
  return cat(static_cast<int>(kind), " ", is_death, " ", at_fault, " ", std::quoted(call), text);
}

Failure Failure::decode(std::string_view encoded) {
  std::istringstream in{std::string(encoded)};
  int kind = 0;
  std::string at_fault;
  Failure failure;
  in >> kind >> failure.is_death >> at_fault >> std::quoted(failure.call);
  failure.kind = static_cast<ErrorKind>(kind);
  for (int rank = 0; rank < std::ssize(at_fault); ++rank) {
    if (at_fault[rank] == '1') failure.ranks.push_back(rank);
  }
  failure.text.assign(std::istreambuf_iterator<char>(in), {});
  return failure;
}

}  // namespace stretto::detail
