#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "embedding/bags.h"
#include "python/bindings.h"

namespace stretto::python {
namespace {

namespace em = detail::embedding;

// Tensors come as addresses and counts, so that this module needs no PyTorch.
using Memory = std::pair<std::uintptr_t, std::size_t>;
// These three have the fields of the structs that they stand for, in their order.
using RawOptions = std::tuple<int, int, int, std::optional<std::int64_t>>;
using RawInput = std::tuple<RawOptions, Memory, Memory, std::optional<Memory>>;
using RawTable = std::tuple<std::string, std::int64_t, std::int64_t, std::vector<std::string>,
                            std::optional<int>, double>;

template <class T>
std::span<const T> span_of(Memory memory) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<const T*>(memory.first), memory.second};
}

em::Batch batch_of(const std::vector<RawInput>& inputs, const std::string& error) {
  em::Batch batch = {.inputs = {}, .error = error};
  for (const auto& [options, ids, bags, weights] : inputs) {
    const auto& [feature, pooling, format, padding_row] = options;
    batch.inputs.push_back({{feature, static_cast<em::Pooling>(pooling),
                             static_cast<em::BagFormat>(format), padding_row},
                            span_of<std::int64_t>(ids),
                            span_of<std::int64_t>(bags),
                            weights ? std::optional(span_of<float>(*weights)) : std::nullopt});
  }
  return batch;
}

em::ShardingPlan plan_of(const std::vector<RawTable>& raw, int rule, int ranks) {
  std::vector<em::Table> tables;
  for (const auto& [name, rows, dim, features, sharding, ids_per_bag] : raw) {
    tables.push_back({name, rows, dim, features, {}, ids_per_bag});
    if (sharding) tables.back().sharding = static_cast<em::Sharding>(*sharding);
  }
  return {std::move(tables), static_cast<detail::Rule>(rule), ranks};
}

// Each gradient is a batch, the number of its output, an address, and the stride of the rows there.
// The events are from the adapter's event_that_owns.
void backward(em::Bags& bags,
              const std::vector<std::tuple<em::Bags::HandlePointer, std::size_t, std::uintptr_t,
                                           std::size_t>>& raw,
              std::vector<em::UpdateSettings> settings, const std::vector<py::capsule>& events) {
  std::vector<em::OutputGradient> gradients;
  gradients.reserve(raw.size());
  for (const auto& [handle, output, address, row_stride] : raw) {
    gradients.push_back(handle->gradient(output, span_of<float>({address, 0}).data(), row_stride));
  }
  std::vector<em::Bags::HasArrived> copies;
  copies.reserve(events.size());
  for (const py::capsule& event : events)
    copies.push_back(*event.get_pointer<em::Bags::HasArrived>());
  const py::gil_scoped_release released;
  bags.backward(std::move(gradients), std::move(settings), std::move(copies));
}

}  // namespace

void bind_embedding(const py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<em::WordBuffer>(module, "WordBuffer", py::buffer_protocol())
      .def_readonly("words", &em::WordBuffer::words)
      .def_buffer([](const em::WordBuffer& self) {
        return py::buffer_info(self.floats(), static_cast<py::ssize_t>(self.words));
      });
  py::class_<em::Shard>(module, "Shard")
      .def_readonly("rank", &em::Shard::rank)
      .def_readonly("first_row", &em::Shard::first_row)
      .def_readonly("rows", &em::Shard::rows)
      .def_readonly("first_column", &em::Shard::first_column)
      .def_readonly("columns", &em::Shard::columns);
  py::class_<em::ShardingPlan>(module, "ShardingPlan")
      .def(py::init(&plan_of))
      .def("shards_of", &em::ShardingPlan::shards_of)
      .def("describe", &em::ShardingPlan::describe);
  py::class_<em::Batch>(module, "Batch").def(py::init(&batch_of));
  py::class_<em::BatchHandle, em::Bags::HandlePointer>(module, "BatchHandle")
      .def("matches", &em::BatchHandle::matches);

  py::class_<em::UpdateSettings>(module, "UpdateSettings")
      .def(py::init<double, double, double, double, double>());
  py::class_<em::Shards>(module, "Shards")
      .def("weights", &em::Shards::weights, py::return_value_policy::copy)
      .def("state", &em::Shards::state, py::return_value_policy::copy)
      .def("update_count", &em::Shards::update_count)
      .def("randomise", &em::Shards::randomise, without_gil);

  py::class_<em::Bags>(module, "Bags")
      .def(py::init([](const py::capsule& communicator, const em::ShardingPlan& plan,
                       const std::string& name, bool updates_at_step) {
        return std::make_unique<em::Bags>(
            *communicator.get_pointer<std::shared_ptr<detail::Communicator>>(), plan, name,
            updates_at_step ? em::UpdateTime::kStep : em::UpdateTime::kBackward);
      }))
      .def_property_readonly("shards", &em::Bags::shards)
      .def("set_threads", &em::Bags::set_threads)
      .def("send", &em::Bags::send, py::arg("batch"), py::arg("prefetched"), py::arg("present"),
           without_gil)
      .def("look_up", &em::Bags::look_up, without_gil)
      .def("forward", &em::Bags::forward, without_gil)
      .def("outputs", &em::Bags::outputs, without_gil)
      .def("ranks_without_batch", &em::Bags::ranks_without_batch, without_gil)
      .def("expect_gradient", &em::Bags::expect_gradient)
      .def("backward", &backward)
      .def("send_empty_gradient", &em::Bags::send_empty_gradient, without_gil)
      .def("take_skipped_updates", &em::Bags::take_skipped_updates)
      .def(
          "step",
          [](em::Bags& self, const std::vector<em::UpdateSettings>& settings) {
            self.step(settings);
          },
          without_gil)
      .def("clear_gradients", &em::Bags::clear_gradients, without_gil)
      .def("scale_gradients", &em::Bags::scale_gradients, without_gil)
      .def("clamp_gradients", &em::Bags::clamp_gradients, without_gil)
      .def("gradient_norms", &em::Bags::gradient_norms, without_gil)
      .def("flush", &em::Bags::flush, without_gil);
}

}  // namespace stretto::python
