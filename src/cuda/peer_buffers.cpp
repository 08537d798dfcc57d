#include "cuda/peer_buffers.h"

#include "base/numbers.h"
#include "base/settings.h"

namespace stretto::detail::cuda {
namespace {

bool all_say_so(Communicator& control_group, bool own) {
  const BufferList side = BufferList::single(&own, 1);
  control_group.run(Call({Op::kAllReduce, DType::kBool, ReduceOp::kMin}, side, side));
  return own;
}

}  // namespace

bool PeerBuffers::could_serve(const Call& call, int size, const DeviceLimits& limits) {
  const auto [op, dtype, reduction, flags, root] = call.signature;
  return op == Op::kAllReduce && reduction == ReduceOp::kSum && size >= 2 && size <= kMaxPeers &&
         (dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16) &&
         call.in.count * size_of(dtype) <= limits.kernel_bytes;
}

PeerBuffers::PeerBuffers(Communicator& control_group, Device& device, Watchdog& watchdog,
                         const DeviceLimits& limits)
    : control_group_(control_group), device_(device), limits_(limits) {
  const auto is_mapped = [](const auto& region) { return region != nullptr; };
  if (!all_say_so(control_group, Settings::read().cuda_kernels && !control_group.spans_hosts()))
    return;
  const std::size_t lane_vectors = limits.lane_bytes / sizeof(Vector);
  const Device::Handle own = device.share(Region::bytes(lane_vectors)).value_or(Device::Handle());
  std::vector<Device::Handle> handles(control_group.size());
  control_group.run(Call({Op::kAllGather}, BufferList::single(&own, sizeof own),
                         BufferList::strided(handles.data(), sizeof own, sizeof own)));
  for (const Device::Handle& handle : handles) {
    mapped_.push_back(own.address != nullptr && handle.address != nullptr ? device.open(handle)
                                                                          : nullptr);
    args_.regions[mapped_.size() - 1] = static_cast<Region*>(mapped_.back().get());
  }
  if (!all_say_so(control_group, std::ranges::all_of(mapped_, is_mapped))) mapped_.clear();
  args_.status = watchdog.status_word();
  args_.lane_vectors = lane_vectors;
  args_.rank = control_group.rank();
  args_.size = control_group.size();
}

void PeerBuffers::launch(const Call& call, StreamHandle stream) const {
  const DType dtype = call.signature.dtype;
  const std::size_t bytes = call.in.count * size_of(dtype);
  if (bytes == 0) return;
  AllReduceArgs args = args_;
  // A little longer than the host's, whose message says more.
  args.timeout_nanoseconds = (control_group_.timeout() + kClosingGrace).count();
  args.in = call.in.data;
  args.residual = call.residual;
  args.out = call.out.data;
  args.count = call.in.count;
  args.element = dtype == DType::kFloat32   ? Element::kFloat32
                 : dtype == DType::kFloat16 ? Element::kFloat16
                                            : Element::kBFloat16;
  args.two_shot = args.size > 2 && bytes > limits_.one_shot_bytes;
  device_.launch(args,
                 std::min(static_cast<int>(divide_up(bytes, limits_.bytes_per_block)), kMaxBlocks),
                 stream);
}

}  // namespace stretto::detail::cuda
