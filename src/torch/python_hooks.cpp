#include "torch/python_hooks.h"

#include <pybind11/pybind11.h>

#include <atomic>
#include <csignal>

#include "base/clock.h"
#include "comm/process.h"

namespace stretto::adapter {
namespace {

using detail::Clock;

std::atomic<unsigned long> main_thread_id = 0;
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
    if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
  }

  bool single_threaded() override {
    if (!on_main_thread()) return false;
    const pybind11::gil_scoped_acquire gil;
    PyThreadState* first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
    return PyThreadState_Next(first) == nullptr;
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
    return PyThread_get_thread_ident() == main_thread_id.load() && Py_IsInitialized() != 0;
  }

  Clock::time_point asked_about_;
};

}  // namespace

void serve_python(unsigned long main_thread, bool watch_sigint) {
  static auto* const program = new PythonHooks;
  main_thread_id.store(main_thread);
  detail::set_hooks(*program);

  struct sigaction action = {};
  sigaction(SIGINT, nullptr, &action);
  const bool plain = (action.sa_flags & SA_SIGINFO) == 0 && action.sa_handler != SIG_DFL &&
                     action.sa_handler != SIG_IGN;
  if (!watch_sigint || !plain || action.sa_handler == note_sigint) return;
  python_sigint = action;
  action.sa_handler = note_sigint;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace stretto::adapter
