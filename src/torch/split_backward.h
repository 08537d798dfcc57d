#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace stretto::adapter {

// A backward pass whose matrix products and convolutions leave their weight gradients for later.
//
// Autograd computes a node's output only if the edge for it is valid. So the edges from those nodes
// to their weights are cut, and one ordinary backward runs, which frees the graph as it goes. The
// nodes' saved tensors and incoming gradients are copied aside on the way. Later the nodes get
// those back, with only the cut edges, and are the roots of a second backward. Every other weight
// gradient costs little beside its input gradient, and is computed in the first.
class SplitBackward {
 public:
  // Runs the first backward. The caller must not hold the GIL, here or in `finish`.
  SplitBackward(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& gradients);
  ~SplitBackward();

  void finish();

 private:
  struct Product;
  class CaptureHook;

  std::vector<std::shared_ptr<Product>> products_;
};

}  // namespace stretto::adapter
