#include "coll/hier/call_summary.h"

#include "base/text.h"
#include "call/partings.h"
#include "call/route.h"
#include "coll/hier/staged_reduction.h"

namespace stretto::detail {

CallSummarizer::Head CallSummarizer::own_head() const {
  const Signature signature = call_.signature;
  const std::size_t item = size_of(signature.dtype);
  std::size_t count = 0;
  std::size_t sent = 0;
  if (has_input()) {
    for (int segment = 0; segment < segments(); ++segment) {
      count += call_.in.at(segment).count;
      if (!keeps_segment(segment)) sent += call_.in.at(segment).count;
    }
  }
  const std::size_t as_input =
      count == 0 ? 0 : sizeof(Input) + table_bytes() + round_up(sent * item, alignof(Input));

  Head head = {.call = {signature, longest_segment(call_)},
               .balance = balance_of(call_, rank_, size_),
               .fused = fused_,
               .line = call_.site.line(),
               .lines = line_term(rank_, call_.site.line())};
  if (as_input <= (from_root(signature.op) ? capacity_ : capacity_ / size_)) {
    head.content = Content::kInputs;
    head.bytes = as_input;
  } else if (reduces(signature.op) && count * item <= capacity_ &&
             !StagedReduction(call_, size_).needs_all_inputs()) {
    head.content = Content::kPartialResult;
    head.bytes = count * item;
  }
  return head;
}

NetBuffer CallSummarizer::own() const {
  const Head head = own_head();
  const StagedReduction reduction_stages(call_, size_);
  NetBuffer summary = pool_.allocate(sizeof head + head.bytes);
  std::byte* next = summary.data() + sizeof head;
  summary.put(0, &head, sizeof head);
  if (head.content == Content::kInputs && head.bytes > 0) write_input(next, head.bytes);
  if (head.content == Content::kPartialResult) {
    for (int segment = 0; segment < segments(); ++segment) {
      reduction_stages.begin(next, call_.in.at(segment).data, call_.in.at(segment).count);
      next += call_.in.at(segment).count * size_of(call_.signature.dtype);
    }
  }
  return summary;
}

void CallSummarizer::write_input(std::byte* to, std::size_t bytes) const {
  new (to) Input{rank_, static_cast<std::uint32_t>(bytes), call_.factor};
  auto* const starts = reinterpret_cast<std::uint32_t*>(to + sizeof(Input));
  std::fill_n(to + sizeof(Input), table_bytes(), std::byte());
  starts[0] = sizeof(Input) + table_bytes();
  for (int segment = 0; segment < segments(); ++segment) {
    const auto [data, count] = keeps_segment(segment) ? Segment() : call_.in.at(segment);
    starts[segment + 1] =
        std::copy_n(data, count * size_of(call_.signature.dtype), to + starts[segment]) - to;
  }
  std::fill(to + starts[segments()], to + bytes, std::byte());
}

CallSummarizer::Head CallSummarizer::merged_head(std::span<const NetBuffer> summaries) const {
  Head all = head_of(summaries[0]);
  // The payloads are read with this rank's dtype and count, so its own call must agree too.
  all.differ |= !agree(all.call, {call_.signature, longest_segment(call_)}, loose_dtypes_);
  for (const NetBuffer& summary : summaries.subspan(1)) {
    const Head& head = head_of(summary);
    all.balance += head.balance;
    all.lines += head.lines;
    all.lines_differ |= head.lines_differ || head.line != all.line;
    all.differ |=
        head.differ || head.fused != all.fused || !agree(all.call, head.call, loose_dtypes_);
    const bool fits = all.content == Content::kInputs ? all.bytes + head.bytes <= capacity_
                                                      : all.bytes == head.bytes;
    if (head.content != all.content || !fits) all.content = Content::kNothing;
    if (all.content == Content::kInputs) all.bytes += head.bytes;
  }
  if (all.differ) all.content = Content::kNothing;
  if (all.content == Content::kNothing) all.bytes = 0;
  return all;
}

NetBuffer CallSummarizer::merge(std::span<const NetBuffer> summaries) const {
  const Head all = merged_head(summaries);
  NetBuffer merged = pool_.allocate(sizeof all + all.bytes);
  merged.put(0, &all, sizeof all);
  std::byte* next = merged.data() + sizeof all;
  if (all.content == Content::kInputs) {
    for (const NetBuffer& summary : summaries) {
      next = std::copy_n(content_of(summary).data(), content_of(summary).size(), next);
    }
  } else if (all.content == Content::kPartialResult) {
    combine_partial_results(next, summaries, 0, all.bytes / size_of(call_.signature.dtype), false);
  }
  return merged;
}

void CallSummarizer::combine_partial_results(std::byte* out, std::span<const NetBuffer> summaries,
                                             std::size_t first, std::size_t count,
                                             bool last) const {
  std::vector<const std::byte*> parts;
  parts.reserve(summaries.size());
  for (const NetBuffer& summary : summaries) {
    parts.push_back(content_of(summary).data() + first * size_of(call_.signature.dtype));
  }
  StagedReduction(call_, size_).combine(out, parts, count, last);
}

CallSummarizer::Conclusion CallSummarizer::conclude(std::span<const NetBuffer> summaries) const {
  const Head all = merged_head(summaries);
  if (all.differ || all.balance != 0) return {Outcome::kDisagreed};
  const auto different_lines = all.lines_differ ? std::optional(all.lines) : std::nullopt;
  if (all.content == Content::kNothing) return {Outcome::kAgreed, different_lines};
  if (all.content == Content::kInputs) {
    finish_from_inputs(summaries);
  } else {
    finish_from_partial_results(summaries);
  }
  return {Outcome::kFinished, different_lines};
}

void CallSummarizer::finish_from_partial_results(std::span<const NetBuffer> summaries) const {
  const std::size_t count = Route(call_, rank_).received_from(rank_).count;
  if (count == 0) return;
  std::size_t first = 0;
  if (segments() > 1) {
    for (int segment = 0; segment < rank_; ++segment) {
      first += call_.in.at(segment).count;
    }
  }
  if (call_.residual == nullptr) {
    return combine_partial_results(call_.out.data, summaries, first, count, true);
  }
  const NetBuffer result = pool_.allocate(count * size_of(call_.signature.dtype));
  combine_partial_results(result.data(), summaries, first, count, true);
  StagedReduction(call_, size_).deliver(result.data(), 0, count);
}

// With all inputs at hand, a reduction gives the same bits as on one host.
void CallSummarizer::finish_from_inputs(std::span<const NetBuffer> summaries) const {
  const Signature signature = call_.signature;
  const Route route(call_, rank_);
  std::vector<const std::byte*> sources(size_);
  std::vector<double> factors(size_);
  for (const NetBuffer& summary : summaries) {
    for (std::span<const std::byte> rest = content_of(summary); !rest.empty();) {
      const auto& input = *reinterpret_cast<const Input*>(rest.data());
      const auto* const starts = reinterpret_cast<const std::uint32_t*>(rest.data() + sizeof input);
      sources[input.rank] = rest.data() + starts[segments() > 1 ? rank_ : 0];
      factors[input.rank] = input.factor;
      rest = rest.subspan(input.bytes);
    }
  }
  if (has_input() && keeps_segment(rank_)) sources[rank_] = call_.in.at(rank_).data;
  if (reduces(signature.op)) {
    const ReduceArgs args = {call_.out.data, sources.data(), size_, factors.data(), call_.residual};
    return reduce_kernel(signature.dtype, signature.reduction)(args, 0,
                                                               route.received_from(rank_).count);
  }
  for (int sender = 0; sender < size_; ++sender) {
    const auto [data, count] = route.received_from(sender);
    if (sender != rank_ || data != call_.in.at(rank_).data)
      std::copy_n(sources[sender], count * size_of(signature.dtype), data);
  }
}

}  // namespace stretto::detail
