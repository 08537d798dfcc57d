// The part of the Python package that needs no PyTorch.
#include <array>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/machine.h"
#include "base/settings.h"
#include "call/streams.h"
#include "cuda/device.h"
#include "kernels/reduce.h"
#include "python/bindings.h"
#include "stretto/error.h"
#include "transport/ucx/ucx_library.h"

namespace py = pybind11;

namespace {

using namespace stretto::detail;

// For each stream that this thread has entered, the stream to return to on leaving it.
thread_local std::vector<StreamId> outer_streams;

// The exception for a failed group: DistBackendError if the program has imported torch.distributed,
// and otherwise RuntimeError.
py::handle failure_type() {
  const py::object dist =
      py::module_::import("sys").attr("modules").attr("get")("torch.distributed");
  return py::getattr(dist, "DistBackendError", PyExc_RuntimeError);
}

void enter_stream(const std::string& name) {
  outer_streams.push_back(set_current_stream(intern_stream(name)));
}

void exit_stream() {
  if (outer_streams.empty()) throw std::runtime_error("this thread is not inside a stream");
  set_current_stream(outer_streams.back());
  outer_streams.pop_back();
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(std::move(thrown));
    } catch (const stretto::Error& error) {
      const bool bad_argument = error.kind() == stretto::ErrorKind::kInvalidArgument;
      py::set_error(bad_argument ? PyExc_ValueError : failure_type(), error.what());
    }
  });

  module.attr("__version__") = STRETTO_VERSION;
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("has_cuda_kernels", [] { return !cuda::kernel_image().empty(); });
  // The engine that STRETTO_NETWORK asks for, or "" if it leaves the choice open.
  module.def("network_choice", [] {
    return std::array{"", "ucx", "gloo"}.at(static_cast<std::size_t>(Settings::read().network));
  });
  module.def("describe_ucx",
             [](const std::string& bundled) { return UcxLibrary::load(bundled).description; });
  module.def("cpu_quota", [] { return Machine::read().quota_cpus; });
  module.def("l2_bytes", [] { return Machine::read().l2_bytes; });

  module.def("numa_nodes", [](const std::set<int>& cpus) { return numa_nodes(cpus); });
  module.def("count_cores", [](const std::set<int>& cpus) { return count_cores(cpus); });
  module.def("obtainable_bytes", [] { return obtainable_bytes(); });

  module.def("check_stream_name", [](const std::string& name) { intern_stream(name); });
  module.def("enter_stream", &enter_stream);
  module.def("exit_stream", &exit_stream);
  module.def("current_stream", [] {
    const StreamId stream = current_stream();
    return stream != nullptr ? std::optional(*stream) : std::nullopt;
  });

  stretto::python::bind_pipeline(module);
  stretto::python::bind_embedding(module);
  stretto::python::bind_trace(module);
}
