#include "torch/python_waits.h"

#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "torch/watch.h"

namespace stretto::adapter {
namespace {

// The GIL guards it. It is never destroyed, since a daemon thread may wait beyond the exit.
auto& future_waiters = *new std::vector<unsigned long>;

// Python may end a thread inside the original method, without the GIL. So these two functions own
// no Python object, and clean up in no destructor.
PyObject* wait_for_future(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                          PyObject* keywords) {
  const unsigned long thread = PyThread_get_thread_ident();
  future_waiters.push_back(thread);
  PyObject* const result = PyObject_Vectorcall(original, arguments, count, keywords);
  if (const auto own = std::ranges::find(future_waiters, thread); own != future_waiters.end())
    future_waiters.erase(own);
  return result;
}

PyObject* wait_for_work(PyObject* original, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* keywords) {
  pybind11::detail::make_caster<c10d::Work> work;
  const bool has_limit = count != 1 || keywords != nullptr;
  const bool is_work = count >= 1 && work.load(arguments[0], false);
  const WatchedWait wait(is_work ? static_cast<c10d::Work*>(work) : nullptr, has_limit);
  PyObject* const result = PyObject_Vectorcall(original, arguments, count, keywords);
  wait.end(result != nullptr);
  return result;
}

template <auto kFunction>
void replace_wait(const pybind11::object& type) {
  static PyMethodDef definition = {
      "wait", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kFunction)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  // A forked child has the replacement already.
  if (definition.ml_doc != nullptr) return;
  const pybind11::object original = type.attr("wait");
  definition.ml_doc = strdup(pybind11::str(original.attr("__doc__")).cast<std::string>().c_str());
  const auto function =
      pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&definition, original.ptr()));
  type.attr("wait") =
      pybind11::reinterpret_steal<pybind11::object>(PyInstanceMethod_New(function.ptr()));
}

}  // namespace

void observe_waits_for_futures(const pybind11::object& future_class) {
  future_waiters.clear();  // A forked child has none of its parent's threads.
  replace_wait<wait_for_future>(future_class);
}

void observe_waits_for_work(const pybind11::object& work_class) {
  replace_wait<wait_for_work>(work_class);
}

std::vector<unsigned long> threads_waiting_for_futures() { return future_waiters; }

}  // namespace stretto::adapter
