#include "torch/split_backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <unordered_set>
#include <utility>

namespace stretto::adapter {
namespace {

namespace nodes = torch::autograd::generated;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

using Operands = std::array<SavedVariable*, 2>;

template <class Type>
bool find_operands(Node& node, SavedVariable Type::* first, SavedVariable Type::* second,
                   Operands& operands) {
  auto* typed = dynamic_cast<Type*>(&node);
  if (typed != nullptr) operands = {&(typed->*first), &(typed->*second)};
  return typed != nullptr;
}

// Returns true, and sets `operands`, if the node is the backward of a matrix product or a
// convolution. Each gradient of such a node costs about as much as its forward.
bool find_operands(Node& node, Operands& operands) {
  using namespace nodes;
  return find_operands(node, &AddmmBackward0::mat1_, &AddmmBackward0::mat2_, operands) ||
         find_operands(node, &MmBackward0::self_, &MmBackward0::mat2_, operands) ||
         find_operands(node, &BmmBackward0::self_, &BmmBackward0::mat2_, operands) ||
         find_operands(node, &BaddbmmBackward0::batch1_, &BaddbmmBackward0::batch2_, operands) ||
         find_operands(node, &LinearBackward0::input_, &LinearBackward0::weight_, operands) ||
         find_operands(node, &ConvolutionBackward0::input_, &ConvolutionBackward0::weight_,
                       operands);
}

template <class... Types>
bool is_one_of(const Node* node) {
  return (... || (dynamic_cast<const Types*>(node) != nullptr));
}

// Whether the node reaches a leaf through views and casts alone. Those nodes save no tensor, so
// both backwards may pass through them.
bool leads_to_weight(const Node* node) {
  using namespace nodes;
  while (is_one_of<TBackward0, ToCopyBackward0, ViewBackward0, UnsafeViewBackward0,
                   ReshapeAliasBackward0, TransposeBackward0, PermuteBackward0, ExpandBackward0,
                   UnsqueezeBackward0, SliceBackward0, SelectBackward0>(node)) {
    node = node->next_edge(0).function.get();
  }
  return is_one_of<torch::autograd::AccumulateGrad>(node);
}

void run_backward(const edge_list& roots, const variable_list& gradients) {
  if (roots.empty()) return;
  torch::autograd::Engine::get_default_engine().execute(
      roots, gradients, /*keep_graph=*/false, /*create_graph=*/false, /*accumulate_grad=*/true);
}

}  // namespace

struct SplitBackward::Product {
  Edge root;
  Operands operands{};
  edge_list cut;  // The node's edges, with those that are not cut left invalid.
  at::Tensor gradient;
  std::array<SavedVariable, 2> saved_operands;
};

// Keeps what the second backward needs. It is the last hook before the node runs, so it sees the
// gradient as all other hooks have left it.
class SplitBackward::CaptureHook final : public torch::autograd::FunctionPreHook {
 public:
  explicit CaptureHook(const std::shared_ptr<Product>& product) : product_(product) {}

  variable_list operator()(const variable_list& gradients) override {
    const auto product = product_.lock();
    if (!product) return gradients;
    product->gradient = gradients[0];
    for (std::size_t i = 0; i < product->saved_operands.size(); ++i) {
      // Under activation checkpointing this recomputes the tensor, and may be done only once.
      const at::Tensor saved = product->operands[i]->unpack();
      const at::Tensor operand = saved.defined() ? saved.detach() : saved;
      *product->operands[i] = SavedVariable(operand, /*is_output=*/false);
      product->saved_operands[i] = SavedVariable(operand, /*is_output=*/false);
    }
    return gradients;
  }

 private:
  std::weak_ptr<Product> product_;
};

SplitBackward::SplitBackward(const std::vector<at::Tensor>& outputs,
                             const std::vector<at::Tensor>& gradients) {
  edge_list roots;
  for (const at::Tensor& output : outputs) {
    roots.push_back(torch::autograd::impl::gradient_edge(output));
  }
  std::unordered_set<const Node*> seen;
  for (edge_list unvisited = roots; !unvisited.empty();) {
    const Edge edge = std::move(unvisited.back());
    unvisited.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
    Node& node = *edge.function;
    edge_list& edges = node.next_edges();
    // A node with a hook on its outputs is not split, because the hook must see all outputs at
    // once.
    if (Operands operands; node.post_hooks().empty() && find_operands(node, operands)) {
      edge_list cut(edges.size());
      for (std::size_t i = 0; i < edges.size(); ++i) {
        if (leads_to_weight(edges[i].function.get())) std::swap(cut[i], edges[i]);
      }
      if (std::ranges::any_of(cut, &Edge::is_valid)) {
        products_.push_back(std::make_shared<Product>(Product{edge, operands, std::move(cut)}));
        node.add_pre_hook(std::make_unique<CaptureHook>(products_.back()));
      }
    }
    unvisited.insert(unvisited.end(), edges.begin(), edges.end());
  }

  run_backward(roots, gradients);
  // Each product keeps only its edges to weights. Its hooks have run, and must not run again.
  for (const auto& product : products_) {
    Node& node = *product->root.function;
    node.next_edges() = std::move(product->cut);
    node.pre_hooks().clear();
    node.tensor_pre_hooks().clear();
    node.retains_grad_hooks().clear();
  }
}

SplitBackward::~SplitBackward() = default;

void SplitBackward::finish() {
  edge_list roots;
  variable_list gradients;
  for (const auto& product : std::exchange(products_, {})) {
    if (!product->gradient.defined()) continue;
    for (std::size_t i = 0; i < product->saved_operands.size(); ++i) {
      *product->operands[i] = std::move(product->saved_operands[i]);
    }
    roots.push_back(product->root);
    gradients.push_back(std::move(product->gradient));
  }
  run_backward(roots, gradients);
}

}  // namespace stretto::adapter
