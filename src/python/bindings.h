#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace stretto::python {

namespace py = pybind11;

void bind_pipeline(py::module_ module);
void bind_embedding(const py::module_& module);
void bind_trace(py::module_& module);

}  // namespace stretto::python
