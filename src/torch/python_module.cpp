// The adapter's Python module. Only stretto's own Python code uses it.
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <array>
#include <unordered_map>

#include "comm/process.h"
#include "torch/backend.h"
#include "torch/errors.h"
#include "torch/forwarder.h"
#include "torch/lazy_views.h"
#include "torch/memory.h"
#include "torch/python_frames.h"
#include "torch/python_hooks.h"
#include "torch/python_waits.h"
#include "torch/split_backward.h"
#include "torch/watch.h"

namespace stretto::adapter {
namespace {

namespace py = pybind11;
using BackendPointer = c10::intrusive_ptr<Backend>;

// The backends of the groups that `fused` knows, by the address of their Python object. The GIL
// guards it. Never destroyed: Python may be gone by then.
auto& known_groups = *new std::unordered_map<std::uintptr_t, BackendPointer>;

// A tensor that needs nothing from the dispatcher.
bool is_plain(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return tensor.has_storage() && !tensor._fw_grad(0).defined() &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize) &&
         !(tensor.requires_grad() && c10::GradMode::is_enabled());
}

// fused(group, x, residual, out), without pybind11, which would cost as much as the call itself.
// It returns None, having done nothing, for an unknown group, or if the call needs the dispatcher.
PyObject* fused(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 4, "fused takes 4 arguments");
  const auto known = known_groups.find(reinterpret_cast<std::uintptr_t>(arguments[0]));
  if (known == known_groups.end()) Py_RETURN_NONE;
  Backend* backend = known->second.get();  // The caller holds the group.
  PyObject* const residual = arguments[2];
  PyObject* const out = arguments[3];
  if (!is_plain(arguments[1]) || (residual != Py_None && !is_plain(residual)) ||
      (out != Py_None && !is_plain(out)) || c10::impl::TorchDispatchModeTLS::stack_len() > 0) {
    Py_RETURN_NONE;
  }
  const at::Tensor& x = THPVariable_Unpack(arguments[1]);
  const auto run = [&](const at::Tensor& result) {
    const py::gil_scoped_release released;
    backend->fused_all_reduce(x, residual != Py_None ? &THPVariable_Unpack(residual) : nullptr,
                              result);
  };
  if (out == Py_None) {
    at::Tensor result = at::empty(x.sizes(), x.options());
    run(result);
    return THPVariable_Wrap(std::move(result));
  }
  const at::Tensor& result = THPVariable_Unpack(out);
  run(result);
  if (!result.is_inference()) result.unsafeGetTensorImpl()->bump_version();
  return Py_NewRef(out);
  END_HANDLE_TH_ERRORS
}

std::array<PyMethodDef, 2> fast_functions = {
    {{"fused", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(fused)), METH_FASTCALL,
      nullptr}}};

BackendPointer make_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                            std::string name, std::chrono::milliseconds timeout,
                            std::vector<int> global_ranks,
                            const std::optional<BackendPointer>& world,
                            std::vector<BackendPointer> others, Backend::Traits traits,
                            bool awaits_reconfigure, std::string statuses_folder) {
  const Backend::Request request = {store,
                                    rank,
                                    size,
                                    std::move(name),
                                    timeout,
                                    std::move(global_ranks),
                                    world.value_or(nullptr),
                                    std::move(others),
                                    std::move(traits),
                                    awaits_reconfigure,
                                    std::move(statuses_folder)};
  const py::gil_scoped_release released;
  return c10::make_intrusive<Backend>(request);
}

auto static_method_of_gloo(const char* name) {
  return [name](const py::args& arguments, const py::kwargs& keywords) {
    const py::object gloo = py::module_::import("torch.distributed").attr("ProcessGroupGloo");
    return gloo.attr(name)(*arguments, **keywords);
  };
}

// Autograd carries a Python hook's exception in a type that only PyTorch's own bindings know.
template <class Body>
auto without_gil(Body body) {
  HANDLE_TH_ERRORS
  const py::gil_scoped_release released;
  return body();
  END_HANDLE_TH_ERRORS_PYBIND
}

void bind_process(py::module_& module) {
  using detail::ExitState;
  py::class_<Folders>(module, "Folders")
      .def(py::init<std::string, std::string, std::string, std::vector<std::string>>(),
           py::arg("torch"), py::arg("stretto"), py::arg("standard_library"),
           py::arg("import_path"));
  module.def("serve_python", [](unsigned long main_thread, Folders folders) {
    prepare_to_read_frames(std::move(folders));
    serve_python(main_thread);
  });
  module.def("watch_sigint", &watch_sigint);
  module.def("observe_waits_for_futures", &observe_waits_for_futures);
  module.def("note_exception", &detail::note_exception);
  module.def("begin_exit", [](bool after_exception) {
    const py::gil_scoped_release released;
    finish_watching_before_exit(!after_exception);
    silence_other_threads();
    detail::begin_exit(after_exception ? ExitState::kError : ExitState::kExiting);
  });
  module.def("finish_exit", [](int status) {
    const py::gil_scoped_release released;
    silence_other_threads();
    detail::finish_exit(status == 0 ? ExitState::kClean : ExitState::kError);
  });
  module.def("status_for_hard_exit", [](int status) {
    const py::gil_scoped_release released;
    finish_watching_before_exit(status == 0);
    return detail::final_exit_status(status);
  });
}

void bind_failure(py::module_& module) {
  using detail::Failure;
  py::enum_<ErrorKind>(module, "ErrorKind", py::module_local())
      .value("invalid_argument", ErrorKind::kInvalidArgument)
      .value("mismatch", ErrorKind::kMismatch)
      .value("rank_lost", ErrorKind::kRankLost)
      .value("deadlock", ErrorKind::kDeadlock)
      .value("timeout", ErrorKind::kTimeout)
      .value("aborted", ErrorKind::kAborted)
      .value("system", ErrorKind::kSystem);
  py::class_<Failure>(module, "Failure", py::module_local())
      .def_readonly("kind", &Failure::kind)
      .def_readonly("ranks", &Failure::ranks)
      .def_readonly("global_ranks", &Failure::global_ranks)
      .def_readonly("is_death", &Failure::is_death)
      .def_readonly("text", &Failure::text);
}

void bind_devices(py::module_& module) {
  using ForwarderPointer = c10::intrusive_ptr<Forwarder>;
  using OptionsPointer = c10::intrusive_ptr<c10d::Backend::Options>;
  using InnerPointer = c10::intrusive_ptr<c10d::Backend>;
  py::class_<Forwarder, c10d::Backend, ForwarderPointer>(module, "Forwarder")
      .def_property_readonly("host", &Forwarder::host)
      .def_property_readonly("inner", &Forwarder::inner_if_made)
      .def_property_readonly("options", &Forwarder::getBackendOptions)
      // PyTorch 2.11 binds this only for NCCL's backend, which does not know Stretto's failures.
      .def("get_error", &Forwarder::getError, py::call_guard<py::gil_scoped_release>())
      .def("note_flight_recorder", [](Forwarder&) {})
      .def(
          "note_recovery", [](Forwarder& self) { self.watch()->note_recovery(); },
          py::call_guard<py::gil_scoped_release>())
      .def("_set_default_timeout", &Forwarder::setTimeout)
      // Methods that only NCCL's backend has, such as register_mem_pool.
      .def("__getattr__", [](const Forwarder& self, const std::string& name) {
        const InnerPointer inner = self.inner_if_made();
        if (inner) return py::getattr(py::cast(inner), name.c_str());
        throw py::attribute_error(
            name +
            " needs NCCL's backend, which a group without a device_id makes at its first call");
      });
  module.def(
      "make_forwarder",
      [](BackendPointer host, c10::intrusive_ptr<c10d::Store> store, c10::Device device,
         const std::optional<InnerPointer>& inner, const std::optional<OptionsPointer>& options,
         const std::optional<ForwarderPointer>& world) {
        if (inner) (*inner)->setBoundDeviceId(device);
        return c10::make_intrusive<Forwarder>(
            Forwarder::Request{std::move(host), std::move(store), device, inner.value_or(nullptr),
                               options.value_or(nullptr), world ? (*world)->watch() : nullptr});
      },
      py::call_guard<py::gil_scoped_release>(), py::arg("host"), py::arg("store"),
      py::arg("device"), py::arg("inner"), py::arg("options"), py::arg("world"));
  // For stretto._core, which knows no PyTorch: a function that tells any thread, without the GIL,
  // whether the device has finished what is on its current stream now. It owns the tensors' memory.
  module.def("event_that_owns", [](c10::Device device, const std::vector<at::Tensor>& tensors) {
    const auto event = std::make_shared<c10::Event>(event_after(current_stream_on(device)));
    std::vector<c10::Storage> storages;
    storages.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) storages.push_back(tensor.storage());
    using IsDone = std::function<bool()>;
    return py::capsule(new IsDone([event, storages] { return event->query(); }),
                       [](void* function) { delete static_cast<IsDone*>(function); });
  });
}

void bind_watch(py::module_& module) {
  using std::chrono::milliseconds;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  py::class_<WatchedBackend>(module, "WatchedBackend")
      .def(py::init([](std::vector<c10::Device> devices, std::string name, std::string device,
                       std::vector<int> ranks, milliseconds timeout, bool is_stream_ordered) {
             return WatchedBackend{std::move(devices),
                                   {std::move(name), std::move(device), std::move(ranks),
                                    detail::limit_from(timeout), is_stream_ordered}};
           }),
           py::arg("devices"), py::arg("name"), py::arg("device"), py::arg("ranks"),
           py::arg("timeout"), py::arg("is_stream_ordered"));
  module.def(
      "start_watching",
      [](c10::intrusive_ptr<c10d::Store> store, int rank, int size, milliseconds timeout,
         std::string bundled_ucx, bool aborts) {
        start_watching({std::move(store), rank, size, timeout, std::move(bundled_ucx), aborts});
      },
      WithoutGil(), py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"),
      py::arg("bundled_ucx"), py::arg("aborts"));
  module.def("stop_watching", &stop_watching, WithoutGil());
  module.def("watch_group", &watch_group, WithoutGil());
  module.def("observe_waits_for_work", &observe_waits_for_work);
}

}  // namespace
}  // namespace stretto::adapter

PYBIND11_MODULE(_stretto_adapter, module) {
  using namespace stretto::adapter;
  py::module_::import("torch.distributed");
  accept_lazy_views();
  if (PyModule_AddFunctions(module.ptr(), fast_functions.data()) != 0)
    throw py::error_already_set();

  py::class_<Backend::Traits>(module, "Traits")
      .def(py::init<std::string, std::string, bool>(), py::arg("asked_as"), py::arg("bundled_ucx"),
           py::arg("takes_cuda") = false);
  py::class_<Backend, c10d::Backend, BackendPointer>(module, "Backend")
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def_property_readonly("host", [](const py::object& self) { return self; })
      .def_property_readonly(
          "all_ranks_take_cuda",
          [](Backend& self) { return self.current_communicator()->all_ranks_take_cuda(); })
      .def_property_readonly("id", [](Backend& self) { return self.current_communicator()->id(); })
      .def_property_readonly("description",
                             [](Backend& self) { return self.current_communicator()->name(); })
      .def_property_readonly("failure",
                             [](Backend& self) { return self.current_communicator()->failure(); })
      .def_property_readonly("has_global_ranks", &Backend::has_global_ranks)
      .def("is_of_same_job",
           [](Backend& self, Backend& other) {
             return &self.current_communicator()->job() == &other.current_communicator()->job();
           })
      .def("shrink_to_survivors", &Backend::shrink_to_survivors,
           py::call_guard<py::gil_scoped_release>())
      .def("note_flight_recorder", &Backend::note_flight_recorder)
      .def("_set_default_timeout", &Backend::setTimeout)
      // For stretto._core, which may have been built with another pybind11.
      .def("communicator",
           [](Backend& self) {
             using Pointer = std::shared_ptr<stretto::detail::Communicator>;
             return py::capsule(new Pointer(self.shared_communicator()),
                                [](void* pointer) { delete static_cast<Pointer*>(pointer); });
           })
      // Programs reach these through a group's backend, to make a ProcessGroupGloo of their own.
      .def_static("create_device", static_method_of_gloo("create_device"))
      .def_static("create_default_device", static_method_of_gloo("create_default_device"))
      // Ranks outside a new group have nothing to do.
      .def("perform_nocolor_split", [](Backend&, const py::object& /*device*/) {})
      .def(
          "fused",
          [](Backend& self, const at::Tensor& x, const std::optional<at::Tensor>& residual,
             const at::Tensor& out) {
            self.fused_all_reduce(x, residual ? &*residual : nullptr, out);
          },
          py::call_guard<py::gil_scoped_release>());
  module.def("remember", [](std::uintptr_t group, const BackendPointer& backend) {
    return known_groups.try_emplace(group, backend).second;
  });
  module.def("forget", [](std::uintptr_t group) { known_groups.extract(group); });
  module.def("make_backend", &make_backend, py::arg("store"), py::kw_only(), py::arg("rank"),
             py::arg("size"), py::arg("name"), py::arg("timeout"), py::arg("global_ranks"),
             py::arg("world") = py::none(), py::arg("others") = py::list(), py::arg("traits"),
             py::arg("awaits_reconfigure") = false, py::arg("statuses_folder") = "");
  module.def("empty", [](const std::vector<int64_t>& shape, at::ScalarType type) {
    return shared_empty(shape, type);
  });
  using Tensors = const std::vector<at::Tensor>&;
  py::class_<SplitBackward>(module, "SplitBackward")
      .def(py::init([](Tensors outputs, Tensors gradients) {
        return without_gil([&] { return std::make_unique<SplitBackward>(outputs, gradients); });
      }))
      .def("finish", [](SplitBackward& self) { without_gil([&] { self.finish(); }); });
  bind_process(module);
  bind_failure(module);
  bind_devices(module);
  bind_watch(module);
}
