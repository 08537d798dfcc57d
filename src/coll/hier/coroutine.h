#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace stretto::detail {

// NOLINTBEGIN(readability-identifier-naming, readability-convert-member-functions-to-static)

// A coroutine that starts when it is awaited, and passes its exception on to whoever awaits it.
class [[nodiscard]] Coroutine {
 public:
  struct promise_type {
    struct Return : std::suspend_always {
      std::coroutine_handle<> await_suspend(std::coroutine_handle<promise_type> self) noexcept {
        return self.promise().caller;
      }
    };

    Coroutine get_return_object() {
      return Coroutine(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    std::suspend_always initial_suspend() { return {}; }
    Return final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { exception = std::current_exception(); }

    std::coroutine_handle<> caller = std::noop_coroutine();
    std::exception_ptr exception;
  };

  Coroutine() = default;
  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Coroutine& operator=(Coroutine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  std::coroutine_handle<> handle() const { return handle_; }

  bool await_ready() const { return false; }
  std::coroutine_handle<> await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().caller = caller;
    return handle_;
  }
  void await_resume() const {
    if (handle_.promise().exception) std::rethrow_exception(handle_.promise().exception);
  }

 private:
  explicit Coroutine(std::coroutine_handle<promise_type> handle) : handle_(handle) {}

  std::coroutine_handle<promise_type> handle_;
};

// Stops a Coroutine, and says where it is to go on.
struct Suspend : std::suspend_always {
  explicit Suspend(std::coroutine_handle<>& place) : place(&place) {}
  void await_suspend(std::coroutine_handle<> self) const { *place = self; }

  std::coroutine_handle<>* place;
};

// NOLINTEND(readability-identifier-naming, readability-convert-member-functions-to-static)

}  // namespace stretto::detail
