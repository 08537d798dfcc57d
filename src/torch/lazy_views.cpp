#include "torch/lazy_views.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backend.h"

namespace stretto::adapter {
namespace {

using c10::DispatchKey;

bool is_our_group(const c10::IValue& value) {
  using Group = c10::intrusive_ptr<c10d::ProcessGroup>;
  if (!value.isCustomClass() || *value.type() != *c10::getCustomClassType<Group>()) return false;
  const Group group = value.toCustomClass<c10d::ProcessGroup>();
  const auto devices = group->getDeviceTypes();
  return std::ranges::count(devices, c10::Device(c10::kCPU)) > 0 &&
         dynamic_cast<Backend*>(group->getBackend(c10::kCPU).get()) != nullptr;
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
  if (std::none_of(first, stack->end(), is_our_group))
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
