#include "torch/lazy_views.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backend.h"
#include "torch/forwarder.h"

namespace stretto::adapter {
namespace {

using c10::DispatchKey;

std::optional<c10::DeviceType> device_type_in(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().device().type();
  if (!value.isList() || value.toList().empty()) return std::nullopt;
  return device_type_in(value.toList().get(0));
}

// Whether the call with these arguments goes to one of Stretto's backends.
bool is_ours(c10::ArrayRef<c10::IValue> arguments) {
  using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
  Group group;
  std::optional<c10::DeviceType> device;
  for (const c10::IValue& value : arguments) {
    if (value.isCustomClass() && *value.type() == *c10::getCustomClassType<Group>())
      group = value.toCustomClass<c10d::ProcessGroup>();
    if (!device) device = device_type_in(value);
  }
  if (!group || !device || std::ranges::count(group->getDeviceTypes(), c10::Device(*device)) == 0)
    return false;
  const auto backend = group->getBackend(*device);
  return dynamic_cast<Backend*>(backend.get()) != nullptr ||
         dynamic_cast<Forwarder*>(backend.get()) != nullptr;
}

c10::IValue resolved(const c10::IValue& value) {
  if (value.isTensor()) return value.toTensor().resolve_conj().resolve_neg();
  if (!value.isList()) return value;
  const auto list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, resolved(list.get(i)));
  return list;
}

void route(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto first = stack->end() - static_cast<std::ptrdiff_t>(op.schema().arguments().size());
  if (!is_ours(torch::jit::last(*stack, op.schema().arguments().size())))
    std::transform(first, stack->end(), first, resolved);
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER,
                                  std::min(DispatchKey::Conjugate, DispatchKey::Negative));
  op.redispatchBoxed(keys & below, stack);
}

}  // namespace

void accept_lazy_views() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    auto* library = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
      if (!op || op->hasKernelForDispatchKey(key)) continue;
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&route>());
    }
  }
}

}  // namespace stretto::adapter
