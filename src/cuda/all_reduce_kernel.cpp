#include "cuda/all_reduce_kernel.h"

#include <algorithm>
#include <atomic>

#include "base/numbers.h"
#include "base/text.h"
#include "record/annotation.h"

namespace stretto::detail::cuda {
namespace {

// It is on a stream of its own, so that the ranks need not order it alike among the program's calls
// on the CPU.
template <class T>
std::vector<T> all_gather_in_set_up(Communicator& group, const T& own) {
  const Annotated hidden({.hidden = true});
  const OnStream aside(intern_stream("kernel"));
  std::vector<T> all(group.size());
  group.run(Call({Op::kAllGather}, BufferList::single(&own, sizeof own),
                 BufferList::strided(all.data(), sizeof own, sizeof own)));
  return all;
}

std::optional<Element> element_of(DType dtype) {
  if (dtype == DType::kFloat32) return Element::kFloat32;
  if (dtype == DType::kFloat16) return Element::kFloat16;
  if (dtype == DType::kBFloat16) return Element::kBFloat16;
  return std::nullopt;
}

}  // namespace

std::string AllReduceKernel::obstacle_to(DType dtype, std::size_t count) {
  if (!element_of(dtype)) return "it sums only float32, float16 and bfloat16";
  if (count * size_of(dtype) > kMaxBytes) return cat("it takes up to ", kMaxBytes >> 20, " MiB");
  return "";
}

AllReduceKernel::AllReduceKernel(Communicator& group,
                                 const std::function<std::shared_ptr<Device>()>& open_device,
                                 const KernelLimits& limits)
    : group_(group), limits_(limits) {
  if (group.spans_hosts()) {
    obstacle_ = "its ranks must be on one host";
  } else if (group.size() > kMaxPeers) {
    obstacle_ = cat("it takes up to ", kMaxPeers, " ranks");
  } else {
    share_buffers(open_device);
  }
}

void AllReduceKernel::share_buffers(const std::function<std::shared_ptr<Device>()>& open_device) {
  std::array<Device::Handle, 2> own;
  const bool has_allocated = on_all_ranks([&] {
    device_ = open_device();
    status_ = device_->new_status_word();
    for (Device::Handle& handle : own)
      handle = device_->share(Region::bytes(limits_.lane_bytes / sizeof(Vector)));
  });
  if (!has_allocated) return;
  const auto handles = all_gather_in_set_up(group_, own);
  on_all_ranks([&] {
    for (const auto& of_rank : handles) {
      for (std::size_t set = 0; set < own.size(); ++set)
        regions_[set].push_back(device_->open(of_rank[set]));
    }
  });
}

bool AllReduceKernel::on_all_ranks(const std::function<void()>& step) {
  Text<256> problem;
  try {
    step();
  } catch (const Error& error) {
    problem = {cat("on rank ", group_.global_ranks()[group_.rank()], ", ", error.what())};
  }
  for (const auto& each : all_gather_in_set_up(group_, problem)) {
    if (obstacle_.empty()) obstacle_ = each.view();
  }
  return obstacle_.empty();
}

void AllReduceKernel::launch(const Call& call, Buffers buffers, StreamHandle stream) const {
  const std::size_t bytes = call.in.count * size_of(call.signature.dtype);
  if (bytes == 0) return;
  // The kernel's timeout is a little longer than the host's, whose message says more.
  const Duration timeout = group_.timeout() + kClosingGrace;
  AllReduceArgs args = {
      .regions = {},
      .in = call.in.data,
      .residual = call.residual,
      .out = call.out.data,
      .status = status_,
      .count = call.in.count,
      .timeout_nanoseconds = static_cast<std::uint64_t>(timeout.count()),
      .lane_vectors = static_cast<std::uint32_t>(limits_.lane_bytes / sizeof(Vector)),
      .rank = group_.rank(),
      .size = group_.size(),
      .element = element_of(call.signature.dtype).value_or(Element::kFloat32),
      .two_shot = group_.size() > 2 && bytes > limits_.one_shot_bytes};
  std::ranges::transform(regions_[static_cast<std::size_t>(buffers)], args.regions,
                         [](const auto& region) { return static_cast<Region*>(region.get()); });
  const int blocks =
      std::min(static_cast<int>(divide_up(bytes, limits_.bytes_per_block)), kMaxBlocks);
  device_->launch(args, blocks, stream);
}

std::optional<Error> AllReduceKernel::error() const {
  const std::uint64_t word = std::atomic_ref(*status_).load();
  const auto status = static_cast<Status>(word);
  if (status != Status::kTimedOut && status != Status::kMismatch) return std::nullopt;
  const int peer = group_.global_ranks().at(word >> 8);
  if (status == Status::kTimedOut) {
    return Error(ErrorKind::kTimeout, cat("timed out after ", seconds(group_.timeout()),
                                          " in all_reduce on its GPU, waiting for rank ", peer));
  }
  return Error(ErrorKind::kMismatch,
               cat("ran an all_reduce of another count or dtype on its GPU than rank ", peer,
                   "; their graphs may differ"));
}

void AllReduceKernel::abort() const {
  std::uint64_t fine = 0;
  std::atomic_ref(*status_).compare_exchange_strong(fine,
                                                    static_cast<std::uint64_t>(Status::kAborted));
}

}  // namespace stretto::detail::cuda
