#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

#include "torch/plan.h"

namespace stretto::adapter {

// A tensor means its logical values in row-major order, whereas NCCL moves memory as it lies. So a
// tensor of any other layout goes through a temporary, which the current stream fills and empties.
class PackedTensors {
 public:
  using Tensors = std::vector<at::Tensor>;
  using Use = Plan::Use;

  // These return what to give the backend in place of their argument.
  at::Tensor pack(const at::Tensor& tensor, Use use);
  Tensors pack(const Tensors& tensors, Use use);
  std::vector<Tensors> pack(const std::vector<Tensors>& lists, Use use);

  void append(PackedTensors other);
  // The program's own output tensors, whether packed or not.
  const Tensors& outputs() const { return outputs_; }
  bool has_outputs_to_unpack() const { return !to_unpack_.empty(); }
  // The current stream must have waited for the call.
  void unpack();

 private:
  Tensors outputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> to_unpack_;  // A tensor, and its temporary.
};

}  // namespace stretto::adapter
