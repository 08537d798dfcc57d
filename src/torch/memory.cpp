#include "torch/memory.h"

#include <ATen/EmptyTensor.h>

#include <memory>

#include "stretto/group.h"
#include "torch/errors.h"

namespace stretto::adapter {
namespace {

class SharedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    using Owner = std::shared_ptr<void>;
    auto* owner = new Owner(bytes > 0 ? guarded([&] { return shared_memory(bytes); }) : nullptr);
    return {owner->get(), owner, [](void* context) { delete static_cast<Owner*>(context); },
            c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

c10::Allocator& shared_allocator() {
  static auto* const allocator = new SharedAllocator;  // Tensors may outlive static objects.
  return *allocator;
}

at::Tensor shared_empty(at::IntArrayRef shape, at::ScalarType type) {
  return at::detail::empty_generic(shape, &shared_allocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CPU), type, std::nullopt);
}

}  // namespace stretto::adapter
