#include "torch/python_devices.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "stretto/error.h"

namespace stretto::adapter {
namespace {

pybind11::object devices_module() { return pybind11::module_::import("stretto._devices"); }

}  // namespace

c10::intrusive_ptr<c10d::Backend> make_inner_backend(const InnerRequest& request) {
  using namespace pybind11::literals;
  const pybind11::gil_scoped_acquire acquired;
  return devices_module()
      .attr("make_inner_on_first_use")(
          "store"_a = request.store, "rank"_a = request.rank, "ranks"_a = request.global_ranks,
          "name"_a = request.name, "timeout"_a = request.timeout, "options"_a = request.options,
          "device"_a = request.device, "are_all_here"_a = request.are_all_here)
      .cast<c10::intrusive_ptr<c10d::Backend>>();
}

bool has_started_device() {
  const pybind11::gil_scoped_acquire acquired;
  return devices_module().attr("has_started")().cast<bool>();
}

// Only the driver of CUDA is built in. The module of any other device must bring its own.
std::shared_ptr<detail::cuda::Device> open_device(c10::Device device) {
  if (device.is_cuda()) return detail::cuda::open_gpu(device.index());
  const pybind11::gil_scoped_acquire acquired;
  const pybind11::object driver = devices_module().attr("kernel_driver")();
  if (driver.is_none()) throw Error(ErrorKind::kSystem, "the device is not a GPU");
  return *driver.cast<pybind11::capsule>().get_pointer<std::shared_ptr<detail::cuda::Device>>();
}

}  // namespace stretto::adapter
