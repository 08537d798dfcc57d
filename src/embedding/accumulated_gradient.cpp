#include "embedding/accumulated_gradient.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>

namespace stretto::detail::embedding {
namespace {

// Unlike std::max, it passes a NaN on.
double larger_magnitude(double largest, double value) {
  return std::abs(value) > largest || std::isnan(value) ? std::abs(value) : largest;
}

}  // namespace

void AccumulatedGradient::add(const SparseGradient& gradient, ForkJoin& jobs) {
  exists_ = true;
  const auto slots = std::make_shared<std::vector<std::uint32_t>>();
  const std::size_t old_count = entries_.size();
  std::size_t old = 0;
  for (const std::uint32_t id : gradient.ids()) {
    while (old < old_count && entries_[old].id < id) ++old;
    const bool is_new = old == old_count || entries_[old].id != id;
    if (is_new) entries_.push_back({id, static_cast<std::uint32_t>(entries_.size())});
    slots->push_back(is_new ? entries_.back().slot : entries_[old].slot);
  }
  std::ranges::inplace_merge(entries_, entries_.begin() + static_cast<std::ptrdiff_t>(old_count),
                             {}, &Entry::id);
  values_.resize(entries_.size() * width_);

  // Adding is a step of SGD at the rate -1.
  jobs.add_sums(gradient.sums().lengths, width_, [this, &gradient, slots](const SumRange& range) {
    row_kernels()[0].update(
        range.of(gradient.sums()),
        {.learning_rate = -1, .table = values_.data(), .ids = &(*slots)[range.first_sum]});
  });
}

std::optional<SparseGradient> AccumulatedGradient::terms() const {
  if (!exists_) return std::nullopt;
  SparseGradient gradient(rows_, width_);
  gradient.reserve(entries_.size());
  for (const Entry& entry : entries_) gradient.add(entry.id, &values_[entry.slot * width_], 1);
  gradient.group();
  return gradient;
}

void AccumulatedGradient::clear(bool set_to_none) {
  exists_ &= !set_to_none;
  // The next step will need about as much memory, unless an earlier one was far larger.
  if (values_.size() < values_.capacity() / 4) {
    values_.shrink_to_fit();
    entries_.shrink_to_fit();
  }
  entries_.clear();
  values_.clear();
}

double AccumulatedGradient::sum_of_powers(double order) const {
  const auto fold = [&](auto step) {
    return std::accumulate(values_.begin(), values_.end(), 0.0, step);
  };
  if (std::isinf(order)) return fold(larger_magnitude);
  if (order == 2) return fold([](double sum, double value) { return sum + value * value; });
  return fold([&](double sum, double value) { return sum + std::pow(std::abs(value), order); });
}

double norm_from(std::span<const double> sums_of_powers, double order) {
  if (std::isinf(order)) {
    return std::accumulate(sums_of_powers.begin(), sums_of_powers.end(), 0.0, larger_magnitude);
  }
  return std::pow(std::accumulate(sums_of_powers.begin(), sums_of_powers.end(), 0.0), 1 / order);
}

}  // namespace stretto::detail::embedding
