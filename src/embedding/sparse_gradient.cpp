#include "embedding/sparse_gradient.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/numbers.h"

namespace stretto::detail::embedding {

// Sorts the terms by a stable radix sort, in as few passes of up to 11 bits as the number of rows
// allows, and then counts the terms of each row.
void SparseGradient::group() {
  if (terms_.empty()) return;
  const auto bits =
      static_cast<std::size_t>(std::bit_width(static_cast<std::uint64_t>(row_count_)));
  const std::size_t digit_bits = divide_up(bits, divide_up(bits, 11));
  const bool is_sorted = std::ranges::is_sorted(terms_, {}, &Term::id);
  std::vector<Term> sorted(is_sorted ? 0 : terms_.size());
  std::vector<std::size_t> starts;
  for (std::size_t shift = 0; shift < bits && !is_sorted; shift += digit_bits) {
    const auto digit = [&](const Term& term) {
      return (term.id >> shift) & ((1U << digit_bits) - 1);
    };
    starts.assign(std::size_t{1} << digit_bits, 0);
    for (const Term& term : terms_) ++starts[digit(term)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::size_t{0});
    for (const Term& term : terms_) sorted[starts[digit(term)]++] = term;
    terms_.swap(sorted);
  }

  const std::size_t count = terms_.size();
  gradients_.resize(count);
  weights_.resize(count);
  ids_.resize(count);
  lengths_.resize(count);
  std::size_t row = 0;
  for (std::size_t i = 0; i < count; ++i) {
    if (i > 0 && terms_[i].id != terms_[i - 1].id) ++row;
    ids_[row] = terms_[i].id;
    ++lengths_[row];
    gradients_[i] = terms_[i].gradient;
    weights_[i] = terms_[i].weight;
  }
  ids_.resize(row + 1);
  lengths_.resize(row + 1);
  terms_ = std::vector<Term>();  // Unlike `clear`, this frees the memory.
}

}  // namespace stretto::detail::embedding
