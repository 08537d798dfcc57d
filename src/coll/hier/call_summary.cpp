#include "coll/hier/call_summary.h"

#include "base/text.h"
#include "call/route.h"
#include "coll/hier/staged_reduction.h"

namespace stretto::detail {

CallSummarizer::Head CallSummarizer::own_head() const {
  const Signature signature = call_.signature;
  const std::size_t item = size_of(signature.dtype);
  const bool sends = !from_root(signature.op) || signature.root == rank_;
  std::size_t count = 0;
  for (int segment = 0; segment < segments() && sends; ++segment)
    count += call_.in.at(segment).count;
  const std::size_t as_input =
      count == 0 ? 0 : sizeof(Input) + table_bytes() + round_up(count * item, alignof(Input));

  Head head = {.call = {signature, longest_segment(call_)},
               .balance = balance_of(call_, rank_, size_),
               .details = hash_of(device_stream_of(call_)) + fused_};
  if (!signature.moves_data()) return head;
  if (as_input <= (from_root(signature.op) ? room_ : room_ / size_)) {
    head.content = Content::kInputs;
    head.bytes = as_input;
  } else if (reduces(signature.op) && count * item <= room_ &&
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
  for (int segment = 0; segment < segments() && head.content == Content::kPartialResult;
       ++segment) {
    reduction_stages.begin(next, call_.in.at(segment).data, call_.in.at(segment).count);
    next += call_.in.at(segment).count * size_of(call_.signature.dtype);
  }
  return summary;
}

void CallSummarizer::write_input(std::byte* to, std::size_t bytes) const {
  new (to) Input{rank_, static_cast<std::uint32_t>(bytes), call_.factor};
  auto* const starts = reinterpret_cast<std::uint32_t*>(to + sizeof(Input));
  std::fill_n(to + sizeof(Input), table_bytes(), std::byte());
  starts[0] = sizeof(Input) + table_bytes();
  for (int segment = 0; segment < segments(); ++segment) {
    const auto [data, count] = call_.in.at(segment);
    starts[segment + 1] =
        std::copy_n(data, count * size_of(call_.signature.dtype), to + starts[segment]) - to;
  }
  std::fill(to + starts[segments()], to + bytes, std::byte());
}

NetBuffer CallSummarizer::merge(std::span<const std::byte* const> summaries) const {
  Head all = head_of(summaries[0]);
  // The payloads are read with this rank's dtype and count, so its own call must agree too.
  all.differ |= !agree(all.call, {call_.signature, longest_segment(call_)}, loose_dtypes_);
  for (const std::byte* summary : summaries.subspan(1)) {
    const Head& head = head_of(summary);
    all.balance += head.balance;
    all.differ |=
        head.differ || head.details != all.details || !agree(all.call, head.call, loose_dtypes_);
    const bool fits =
        all.content == Content::kInputs ? all.bytes + head.bytes <= room_ : all.bytes == head.bytes;
    if (head.content != all.content || !fits) all.content = Content::kNothing;
    if (all.content == Content::kInputs) all.bytes += head.bytes;
  }
  if (all.differ) all.content = Content::kNothing;
  if (all.content == Content::kNothing) all.bytes = 0;
  NetBuffer merged = pool_.allocate(sizeof all + all.bytes);
  merged.put(0, &all, sizeof all);
  std::byte* next = merged.data() + sizeof all;
  std::vector<const std::byte*> parts;
  for (const std::byte* summary : summaries) {
    parts.push_back(summary + sizeof all);
    if (all.content == Content::kInputs)
      next = std::copy_n(parts.back(), head_of(summary).bytes, next);
  }
  if (all.content == Content::kPartialResult) {
    StagedReduction(call_, size_)
        .combine(next, parts, all.bytes / size_of(call_.signature.dtype), false);
  }
  return merged;
}

CallSummarizer::Outcome CallSummarizer::conclude(const std::byte* summary) const {
  const Head& all = head_of(summary);
  if (all.differ || all.balance != 0) return Outcome::kDisagreed;
  if (all.content == Content::kNothing) return Outcome::kAgreed;
  const std::byte* content = summary + sizeof all;
  const std::size_t count = Route(call_, rank_).received_from(rank_).count;
  if (all.content == Content::kInputs) {
    finish_from_inputs({content, all.bytes});
  } else if (count > 0) {
    const std::size_t item = size_of(call_.signature.dtype);
    for (int segment = 0; segment < rank_ && segments() > 1; ++segment)
      content += call_.in.at(segment).count * item;
    const StagedReduction reduction_stages(call_, size_);
    const NetBuffer result = pool_.allocate(count * item);
    reduction_stages.combine(result.data(), {&content, 1}, count, true);
    reduction_stages.deliver(result.data(), 0, count);
  }
  return Outcome::kFinished;
}

// With all inputs at hand, a reduction has the bits that it has on one host.
void CallSummarizer::finish_from_inputs(std::span<const std::byte> inputs) const {
  const Signature signature = call_.signature;
  const Route route(call_, rank_);
  std::vector<const std::byte*> sources(size_);
  std::vector<double> factors(size_);
  while (!inputs.empty()) {
    const auto& input = *reinterpret_cast<const Input*>(inputs.data());
    const auto* const starts = reinterpret_cast<const std::uint32_t*>(inputs.data() + sizeof input);
    sources[input.rank] = inputs.data() + starts[segments() > 1 ? rank_ : 0];
    factors[input.rank] = input.factor;
    inputs = inputs.subspan(input.bytes);
  }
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
