#include "embedding/sparse_gradient.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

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
  // At first `lengths_` holds the index that follows each row's last term. Every term overwrites
  // it, which saves an unpredictable branch. The differences of those indices are the lengths.
  std::size_t row = 0;
  std::uint32_t previous = terms_[0].id;
  for (std::size_t i = 0; i < count; ++i) {
    const Term term = terms_[i];
    row += static_cast<std::size_t>(term.id != std::exchange(previous, term.id));
    ids_[row] = term.id;
    lengths_[row] = i + 1;
    gradients_[i] = term.gradient;
    weights_[i] = term.weight;
  }
  ids_.resize(row + 1);
  lengths_.resize(row + 1);
  std::adjacent_difference(lengths_.begin(), lengths_.end(), lengths_.begin());
  terms_ = std::vector<Term>();  // Unlike `clear`, this frees the memory.
}

}  // namespace stretto::detail::embedding
