#include "status/blocked_call.h"

#include <iomanip>
#include <set>
#include <sstream>
#include <utility>

#include "base/text.h"

namespace stretto::detail {
namespace {

std::vector<BlockedCall> decode_blocked_calls(const std::string& encoded) {
  std::vector<BlockedCall> calls;
  std::istringstream in(encoded);
  in.imbue(std::locale::classic());
  BlockedCall call;
  for (std::size_t count = 0; in >> call.rank >> call.any >> count;) {
    call.awaited.resize(count);
    for (std::uint64_t& process : call.awaited) in >> process;
    in >> std::quoted(call.text);
    calls.push_back(call);
  }
  return calls;
}

}  // namespace

std::string encode(const std::vector<BlockedCall>& calls) {
  std::set<std::pair<bool, std::vector<std::uint64_t>>> seen;
  std::string encoded;
  for (const BlockedCall& call : calls) {
    if (!seen.emplace(call.any, call.awaited).second) continue;
    encoded += cat(call.rank, " ", call.any, " ", call.awaited.size(), " ");
    for (const std::uint64_t process : call.awaited) encoded += std::to_string(process) + " ";
    encoded += cat(std::quoted(call.text), "\n");
  }
  return encoded;
}

std::optional<BlockedProcess> read_blocked_calls(const Process& process) {
  const auto state = StatusPage::of(process).wait_state.read();
  if (!state || state->episode == 0) return std::nullopt;
  const auto encoded = PublishedText::read(process.mapping(), state->calls);
  if (!encoded) return std::nullopt;
  return BlockedProcess{*state, decode_blocked_calls(*encoded)};
}

std::string describe_process(const Process& process, int global_rank) {
  std::string text = cat("Rank ", global_rank, " (pid ", process.header().pid, ")");
  if (process.exit_state() == ExitState::kRunning) {
    if (process.stopped()) {
      text += " is stopped, by a signal or a debugger. It";
    } else if (const auto blocked = read_blocked_calls(process)) {
      text += cat(" is itself waiting in ", blocked->calls.at(0).text, ". It");
    }
  }
  StatusPage& page = StatusPage::of(process);
  const std::string calls = page.record.last_calls(3);
  text += calls.empty() ? " has made no call." : cat(" last called, newest first: ", calls, ".");
  if (const auto error = page.last_error.read()) text += cat(" Its last error: ", error->view());
  return text;
}

}  // namespace stretto::detail
