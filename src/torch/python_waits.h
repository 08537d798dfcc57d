#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace stretto::adapter {

// A program waits for futures, and for the work of other backends, in PyTorch's own methods. These
// two replace such a class's `wait` with one that notes the wait, and then calls the original. All
// three need the GIL.
void observe_waits_for_futures(const pybind11::object& future_class);
void observe_waits_for_work(const pybind11::object& work_class);

std::vector<unsigned long> threads_waiting_for_futures();

}  // namespace stretto::adapter
