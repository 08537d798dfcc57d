#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pipeline/balance.h"
#include "pipeline/build.h"
#include "pipeline/csv.h"
#include "pipeline/draw.h"
#include "pipeline/executor.h"
#include "python/bindings.h"

namespace stretto::python {
namespace {

using namespace detail::pipeline;

// Payloads and transfer handles are Python objects, so the executor runs with the GIL held.
Payload payload_of(py::object object) {
  return object.is_none() ? nullptr : std::make_shared<py::object>(std::move(object));
}

py::object object_in(const Payload& payload) {
  return payload ? std::move(*std::static_pointer_cast<py::object>(payload)) : py::none();
}

class PythonStageRunner final : public StageRunner {
 public:
  explicit PythonStageRunner(py::object self) : self_(std::move(self)) {}

  Payload compute(const Action& action, Payload input) override {
    return payload_of(self_.attr("compute")(action.stage, name_of(action.kind), action.microbatch,
                                            object_in(input)));
  }
  void after_forwards(bool failed) override { self_.attr("after_forwards")(failed); }
  void after_backwards(int stage, bool failed) override {
    self_.attr("after_backwards")(stage, failed);
  }

 private:
  py::object self_;
};

class PythonStageComm final : public StageComm {
 public:
  explicit PythonStageComm(py::object self) : self_(std::move(self)) {}

  TransferHandle start_send(int peer, int tag, Payload payload) override {
    return payload_of(self_.attr("start_send")(peer, tag, object_in(payload)));
  }
  TransferHandle start_receive(int peer, int tag) override {
    return payload_of(self_.attr("start_receive")(peer, tag));
  }
  void finish_send(TransferHandle transfer) override {
    self_.attr("finish_send")(object_in(transfer));
  }
  Payload finish_receive(TransferHandle transfer) override {
    return payload_of(self_.attr("finish_receive")(object_in(transfer)));
  }

 private:
  py::object self_;
};

Costs costs_of(const std::vector<std::array<double, 4>>& stages, double weight_memory) {
  Costs costs = {.stages = {}, .weight_memory = weight_memory};
  for (const auto& [forward, input, weight, transfer] : stages) {
    costs.stages.push_back({forward, input, weight, transfer});
  }
  return costs;
}

py::dict metrics_of(const Schedule& schedule, const Costs& costs) {
  using namespace py::literals;
  const Simulation result = simulate(schedule, costs);
  return py::dict("ranks"_a = schedule.ranks(), "stages"_a = schedule.stages(),
                  "microbatches"_a = schedule.microbatches(), "bubble_rate"_a = result.bubble_rate,
                  "makespan"_a = result.makespan, "longest_span"_a = result.longest_span,
                  "work"_a = result.work, "peak_memory"_a = std::ranges::max(result.peak_memory),
                  "peak_memory_by_rank"_a = result.peak_memory);
}

}  // namespace

void bind_pipeline(py::module_ module) {
  module.attr("SCHEDULE_KINDS") = schedule_kinds();
  module.attr("WEIGHT_MEMORY") = Costs().weight_memory;
  py::class_<Costs>(module, "Costs").def(py::init(&costs_of));

  py::class_<Schedule>(module, "Schedule")
      .def_property_readonly("ranks", &Schedule::ranks)
      .def_property_readonly("stages", &Schedule::stages)
      .def_property_readonly("microbatches", &Schedule::microbatches)
      .def("stages_of", &Schedule::stages_of)
      .def("csv",
           [](const Schedule& self, bool transfers, bool waits) {
             if (!transfers) return write_csv(self, CsvFormat::kComputeOnly);
             return write_csv(self, waits ? CsvFormat::kWaits : CsvFormat::kTransfers);
           })
      .def("simulate", &metrics_of)
      .def("draw_text", &draw_text)
      .def("draw_svg", &draw_svg);
  module.def("read_schedule", [](const py::bytes& bytes) { return read_csv(bytes); });
  module.def(
      "build_schedule",
      [](const std::string& kind, std::int64_t ranks, std::int64_t microbatches,
         std::optional<std::int64_t> stages_per_rank, const Costs& costs,
         std::optional<double> memory, bool step_barrier) {
        return build(kind, {ranks, microbatches, stages_per_rank, costs, memory, step_barrier});
      },
      py::arg("kind"), py::arg("ranks"), py::arg("microbatches"), py::arg("stages_per_rank"),
      py::arg("costs"), py::arg("memory"), py::arg("step_barrier"),
      py::call_guard<py::gil_scoped_release>());

  module.def("balance_stages", &balance_stages);

  py::class_<Executor>(module, "Executor")
      .def(py::init<const Schedule&, int, bool>())
      .def("run",
           [](Executor& self, py::object stages, py::object comm, bool forward_only) {
             PythonStageRunner python_stages(std::move(stages));
             PythonStageComm python_comm(std::move(comm));
             return self.run(python_stages, python_comm, forward_only);
           })
      .def("note_time",
           [](Executor& self, int stage, const std::string& kind, double seconds) {
             // The kinds of computation come first, in this order.
             self.note_time(stage, static_cast<Kind>(std::string_view("FIWB").find(kind)), seconds);
           })
      .def("measured", [](const Executor& self) {
        std::map<int, std::array<double, 3>> seconds;
        for (const auto& [stage, cost] : self.measured()) {
          seconds[stage] = {cost.forward, cost.input, cost.weight};
        }
        return seconds;
      });
}

}  // namespace stretto::python
