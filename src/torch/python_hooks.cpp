#include "torch/python_hooks.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <csignal>

#include "base/clock.h"
#include "comm/process.h"
#include "torch/backward.h"
#include "torch/python_waits.h"
#include "torch/sites.h"

namespace stretto::adapter {
namespace {

using detail::Clock;

struct sigaction python_sigint = {};
// When a SIGINT came that Python's main thread is not yet known to have seen.
std::atomic<Clock::time_point> undelivered_since = Clock::time_point();

void note_sigint(int signal) {
  undelivered_since.store(Clock::now());
  python_sigint.sa_handler(signal);
}

class PythonHooks final : public detail::LanguageHooks {
 public:
  void check_interrupt() override {
    if (!on_main_thread()) return;
    const pybind11::gil_scoped_acquire gil;
    undelivered_since.store({});
    ++running_handlers_;
    const bool has_raised = PyErr_CheckSignals() != 0;
    --running_handlers_;
    if (has_raised) throw pybind11::error_already_set();
  }

  detail::Site current_site() override { return origin_of_call().site; }

  std::string describe_stacks() override { return describe_python_stacks(); }

  detail::ThreadExamination examine_threads(const detail::WaitingThreads& waiting) override {
    using detail::ThreadState;
    if (Py_IsInitialized() == 0) return {ThreadState::kUnclear};
    const pybind11::gil_scoped_acquire gil;
    const auto examine = pybind11::module_::import("stretto._threads").attr("examine");
    const auto [state, time_of_sleepers] =
        examine(waiting.without_limit, threads_waiting_for_futures(),
                threads_at_end_of_backward(waiting.calls),
                pybind11::arg("watched") = waiting.calls == detail::WaitingThreads::Calls::kWatched)
            .cast<std::pair<int, std::int64_t>>();
    // A signal's handler interrupts a wait, and may make calls.
    if (waiting.any_with_limit || running_handlers_ > 0) return {ThreadState::kUnclear};
    return {static_cast<ThreadState>(state), time_of_sleepers};
  }

  // A pending call runs as soon as the main thread is back in Python.
  bool has_undelivered_interrupt() override {
    using namespace std::chrono_literals;
    const Clock::time_point since = undelivered_since.load();
    if (since == Clock::time_point()) return false;
    const auto age = Clock::now() - since;
    if (std::exchange(asked_about_, since) != since) {
      const auto heard = [](void*) {
        undelivered_since.store({});
        return 0;
      };
      // A signal that is already old came while no task was running, and concerns none.
      if (age > 100ms || Py_IsInitialized() == 0 || Py_AddPendingCall(heard, nullptr) != 0) {
        heard(nullptr);
      }
      return false;
    }
    return age > 300ms && undelivered_since.exchange({}) == since;
  }

 private:
  static bool on_main_thread() {
    return PyThread_get_thread_ident() == main_thread_id() && Py_IsInitialized() != 0;
  }

  Clock::time_point asked_about_;
  int running_handlers_ = 0;  // The GIL guards it.
};

}  // namespace

void serve_python(unsigned long main_thread) {
  static auto* const program = new PythonHooks;
  set_main_thread_id(main_thread);
  detail::set_hooks(*program);
}

void note_exception_being_handled() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return;
  const pybind11::gil_scoped_acquire gil;
  pybind11::module_::import("stretto._exceptions").attr("note_the_one_being_handled")();
}

void watch_sigint() {
  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  const bool plain = (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
                     action.sa_handler != SIG_IGN;
  if (!plain || action.sa_handler == note_sigint) return;
  python_sigint = action;
  action.sa_handler = note_sigint;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace stretto::adapter
