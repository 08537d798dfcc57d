#include "torch/packed_tensors.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <iterator>

namespace stretto::adapter {

at::Tensor PackedTensors::pack(const at::Tensor& tensor, Use use) {
  if (use != Use::kRead) outputs_.push_back(tensor);
  if (!tensor.defined() || tensor.layout() != at::kStrided || is_plain_memory(tensor))
    return tensor;
  if (use != Use::kRead) at::assert_no_internal_overlap(tensor);
  const BareDispatch bare;
  at::Tensor temporary = at::empty(tensor.sizes(), tensor.options());
  if (use != Use::kWrite) copy_values(temporary, tensor);
  if (use != Use::kRead) to_unpack_.emplace_back(tensor, temporary);
  return temporary;
}

PackedTensors::Tensors PackedTensors::pack(const Tensors& tensors, Use use) {
  Tensors packed;
  packed.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) packed.push_back(pack(tensor, use));
  return packed;
}

std::vector<PackedTensors::Tensors> PackedTensors::pack(const std::vector<Tensors>& lists,
                                                        Use use) {
  std::vector<Tensors> packed;
  packed.reserve(lists.size());
  for (const Tensors& tensors : lists) packed.push_back(pack(tensors, use));
  return packed;
}

void PackedTensors::append(PackedTensors other) {
  std::ranges::move(other.outputs_, std::back_inserter(outputs_));
  std::ranges::move(other.to_unpack_, std::back_inserter(to_unpack_));
}

void PackedTensors::unpack() {
  const BareDispatch bare;
  for (const auto& [tensor, temporary] : std::exchange(to_unpack_, {}))
    copy_values(tensor, temporary);
}

}  // namespace stretto::adapter
