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
// The ids, the lengths, the weights, and whether the feature is unpooled.
using RawInput = std::tuple<Memory, Memory, std::optional<Memory>, bool>;
// The fields of em::Table, in their order.
using RawTable = std::tuple<std::string, std::int64_t, std::int64_t, int, std::vector<std::string>,
                            std::optional<int>, double>;

template <class T>
std::span<const T> span_of(Memory memory) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {reinterpret_cast<const T*>(memory.first), memory.second};
}

em::Batch batch_of(const std::vector<RawInput>& inputs, const std::string& error) {
  em::Batch batch = {.inputs = {}, .error = error};
  for (const auto& [ids, lengths, weights, unpooled] : inputs) {
    batch.inputs.push_back({span_of<std::int64_t>(ids), span_of<std::int64_t>(lengths),
                            weights ? std::optional(span_of<float>(*weights)) : std::nullopt,
                            unpooled});
  }
  return batch;
}

em::ShardingPlan plan_of(const std::vector<RawTable>& raw, int rule, int ranks) {
  std::vector<em::Table> tables;
  for (const auto& [name, rows, dim, pooling, features, sharding, ids_per_bag] : raw) {
    tables.push_back(
        {name, rows, dim, static_cast<em::Pooling>(pooling), features, {}, ids_per_bag});
    if (sharding) tables.back().sharding = static_cast<em::Sharding>(*sharding);
  }
  return {std::move(tables), static_cast<detail::Rule>(rule), ranks};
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

  py::class_<em::Bags>(module, "Bags")
      .def(py::init([](const py::capsule& communicator, const em::ShardingPlan& plan,
                       const std::string& name, float epsilon) {
        return std::make_unique<em::Bags>(
            *communicator.get_pointer<std::shared_ptr<detail::Communicator>>(), plan, name,
            epsilon);
      }))
      .def("weights", &em::Bags::weights, py::return_value_policy::copy)
      .def("state", &em::Bags::state, py::return_value_policy::copy)
      .def("randomise", &em::Bags::randomise, without_gil)
      .def("send", &em::Bags::send, py::arg("batch"), py::arg("prefetched"), py::arg("present"),
           without_gil)
      .def("look_up", &em::Bags::look_up, without_gil)
      .def("forward", &em::Bags::forward, without_gil)
      .def("outputs", &em::Bags::outputs, without_gil)
      .def("ranks_without_batch", &em::Bags::ranks_without_batch, without_gil)
      .def("send_empty_gradient", &em::Bags::send_empty_gradient, without_gil)
      .def("flush", &em::Bags::flush, without_gil)
      .def(
          // Each gradient comes as its address and the stride of its rows. `event` is from the
          // adapter's event_that_owns.
          "backward",
          [](em::Bags& self, const em::Bags::HandlePointer& handle, const std::vector<Memory>& raw,
             double learning_rate, const std::optional<py::capsule>& event) {
            std::vector<em::Gradient> gradients;
            gradients.reserve(raw.size());
            for (const Memory& rows : raw)
              gradients.push_back({span_of<float>({rows.first, 0}).data(), rows.second});
            using HasArrived = std::function<bool()>;
            HasArrived has_arrived = event ? *event->get_pointer<HasArrived>() : nullptr;
            const py::gil_scoped_release released;
            self.backward(handle, gradients, learning_rate, std::move(has_arrived));
          });
}

}  // namespace stretto::python
