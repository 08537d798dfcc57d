// ATen's operators on the device. Each runs its CPU kernel, later, on the current stream's thread.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "simulated/simulated.h"

namespace stretto::test::sim {
namespace {

using torch::jit::Stack;
using Convert = std::function<at::Tensor(const at::Tensor&)>;

constexpr c10::DispatchKeySet kOnDevice(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &device_allocator(), kOnDevice,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> /*pinned*/) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kOnDevice,
                                           c10::dtype_or_default(dtype));
}

// As in CUDA, a copy with the host blocks unless it is asked not to, and its memory is pinned.
// That memory then lasts until the copy has ended.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const at::Tensor& on_host = from.is_cpu() ? from : to;
  const bool is_late = on_host.is_cpu() && non_blocking && is_pinned(on_host.storage().data());
  enqueue([from = alias_on_cpu(from), to = alias_on_cpu(to),
           pinned = is_late ? on_host.storage() : c10::Storage()] { to.copy_(from); });
  if (on_host.is_cpu() && !is_late) synchronize(current_stream());
  return to;
}

void record_tensor(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

// A kernel gets a tensor on the CPU by value.
at::Tensor copy_of_argument(const at::Tensor& tensor) {
  at::Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  return copy;
}

c10::IValue converted(const c10::IValue& value, const Convert& convert) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isTensor()) return value.toTensor().defined() ? convert(value.toTensor()) : value;
  if (!value.isList()) return value;
  const auto list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, converted(list.get(i), convert));
  return list;
}

Stack on_cpu(const Stack& arguments, const Convert& convert) {
  Stack stack;
  for (const c10::IValue& value : arguments) {
    stack.push_back(converted(value, [&](const at::Tensor& tensor) {
      return tensor.is_cpu() ? copy_of_argument(tensor) : convert(tensor);
    }));
  }
  return stack;
}

void for_each_pair(const c10::IValue& first, const c10::IValue& second,
                   const std::function<void(const at::Tensor&, const at::Tensor&)>& visit) {
  if (first.isTensor() && first.toTensor().defined()) visit(first.toTensor(), second.toTensor());
  for (std::size_t i = 0; first.isList() && i < first.toList().size(); ++i)
    for_each_pair(first.toList().get(i), second.toList().get(i), visit);
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

bool changes_only_metadata(const c10::OperatorHandle& op) {
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  };
  return std::ranges::any_of(op.schema().returns(), is_view) || op.hasTag(at::Tag::inplace_view) ||
         op.schema().name() == "aten::set_" || op.schema().name() == "aten::is_set_to";
}

// These block the host on a GPU too, except for the random ones, which need the CPU's generator.
bool needs_values_now(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         op.hasTag(at::Tag::nondeterministic_seeded);
}

// The kernel first runs on stand-ins, which tells the shapes of its results. Those are zeros, or
// copies for an operator that needs the values now, for which this run is the only one.
void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  if (changes_only_metadata(op)) return op.redispatchBoxed(cpu, stack);
  const c10::FunctionSchema& schema = op.schema();
  const Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const bool is_now = needs_values_now(op);
  if (is_now) synchronize(current_stream());
  const Stack stand_ins = on_cpu(arguments, [&](const at::Tensor& tensor) {
    return is_now ? alias_on_cpu(tensor).clone() : at::zeros_like(alias_on_cpu(tensor));
  });
  Stack results = stand_ins;
  op.redispatchBoxed(cpu, &results);

  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    for_each_pair(arguments[i], stand_ins[i], [&](const at::Tensor& own, const at::Tensor& made) {
      if (own.sizes() != made.sizes()) own.resize_(made.sizes());
      if (is_now) alias_on_cpu(own).copy_(made);
    });
  }
  Stack targets(results.size());  // Where the kernel's new results go.
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (const c10::AliasInfo* const alias = schema.returns()[i].alias_info()) {
      const auto is_same = [&](const c10::Argument& argument) {
        return argument.alias_info() != nullptr && *argument.alias_info() == *alias;
      };
      const auto argument = std::ranges::find_if(schema.arguments(), is_same);
      stack->push_back(arguments.at(argument - schema.arguments().begin()));
      continue;
    }
    stack->push_back(converted(results[i], [](const at::Tensor& made) {
      return at::empty_like(made, made.options().device(kDevice));
    }));
    targets[i] = converted(stack->back(), alias_on_cpu);
  }
  const auto store = [targets](const Stack& values) {
    for (std::size_t i = 0; i < targets.size(); ++i)
      for_each_pair(targets[i], values[i], [](auto& target, auto& value) { target.copy_(value); });
  };
  if (is_now) return store(results);
  enqueue([op, cpu, store, values = on_cpu(arguments, alias_on_cpu)]() mutable {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    op.redispatchBoxed(cpu, &values);
    store(values);
  });
}

}  // namespace

at::Tensor alias_on_cpu(const at::Tensor& tensor) {
  at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                   at::TensorOptions(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_tensor);
  // Otherwise it becomes mse_loss.out, which in PyTorch 2.11 enlarges its output for a while. An
  // alias on the CPU cannot be enlarged.
  library.impl("mse_loss", torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

}  // namespace stretto::test::sim
