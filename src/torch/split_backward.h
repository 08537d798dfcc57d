#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace stretto::adapter {

// A backward pass whose matrix products and convolutions leave their weight gradients for later.
//
// Autograd computes a node's output only if the edge for that output is valid. So the edges from
// the product nodes to their weights are cut, and one ordinary backward runs, which frees the graph
// as it goes. On the way, a hook keeps each product's saved tensors and incoming gradient. `finish`
// gives those back to the nodes, restores only the edges that were cut, and runs a second backward
// with the products as its roots. Every other weight gradient costs little beside its input
// gradient, and is computed in the first backward.
class SplitBackward {
 public:
  // Runs the first backward. The caller must not hold the GIL, here or in `finish`.
  SplitBackward(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& gradients);
  ~SplitBackward();

  // Runs the second backward, which accumulates the products' weight gradients.
  void finish();

 private:
  struct Product;
  class CaptureHook;

  std::vector<std::shared_ptr<Product>> products_;
};

}  // namespace stretto::adapter
