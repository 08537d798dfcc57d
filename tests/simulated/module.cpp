// What tests/python/devices/simulated.py needs of the device.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "simulated/simulated.h"

namespace stretto::test::sim {
namespace {

struct Gate {
  std::shared_ptr<std::atomic<bool>> is_open = std::make_shared<std::atomic<bool>>(false);
};

struct Graph {
  std::function<void()> run;
};

}  // namespace
}  // namespace stretto::test::sim

PYBIND11_MODULE(_simulated, module) {
  namespace py = pybind11;
  using namespace stretto::test;
  using namespace stretto::test::sim;
  using Duration = ThreadDevice::Clock::duration;
  module.def("start", [](bool one_queue, Duration lag_of_default, Duration lag_of_others) {
    start_device({one_queue, lag_of_default, lag_of_others});
    register_memory();
  });
  module.def("driver", [] {
    return py::capsule(new std::shared_ptr<stretto::detail::cuda::Device>(device()));
  });
  module.def("kernel_launches", [] { return device()->launches.load(); });
  module.def("refuse_peer_access", [] { device()->has_peer_access = false; });
  module.def("reserved_bytes", [] { return memory_counts().reserved_bytes; });
  module.def("recorded_streams", [] { return memory_counts().recorded_streams; });
  // These two hold up the current stream, and not the host.
  module.def("sleep",
             [](Duration time) { enqueue([time] { std::this_thread::sleep_for(time); }); });
  py::class_<Gate>(module, "Gate")
      .def(py::init([] {
        Gate gate;
        enqueue([is_open = gate.is_open] { is_open->wait(false); });
        return gate;
      }))
      .def("open", [](const Gate& self) {
        self.is_open->store(true);
        self.is_open->notify_all();
      });
  module.def("begin_capture", [] { ThreadDevice::begin_capture(handle_of(current_stream())); });
  module.def("end_capture",
             [] { return Graph{ThreadDevice::end_capture(handle_of(current_stream()))}; });
  py::class_<Graph>(module, "Graph").def("replay", [](const Graph& self) { enqueue(self.run); });
  bind_backend(module);
}
