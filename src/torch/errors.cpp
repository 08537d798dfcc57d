#include "torch/errors.h"

#include <c10/util/Exception.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace stretto::adapter {
namespace {

std::atomic<pthread_t> exiting_thread = 0;
std::atomic<bool> has_raised_failure = false;

}  // namespace

std::exception_ptr to_torch(const Error& error) {
  if (error.kind() == ErrorKind::kInvalidArgument) {
    return std::make_exception_ptr(c10::ValueError(error.what(), nullptr));
  }
  return std::make_exception_ptr(c10::DistBackendError(error.what(), nullptr));
}

void throw_to_torch(const Error& error) {
  const pthread_t exiting = exiting_thread.load();
  if (exiting != 0 && exiting != pthread_self()) {
    for (;;) pause();
  }
  if (error.kind() != ErrorKind::kInvalidArgument) has_raised_failure.store(true);
  std::rethrow_exception(to_torch(error));
}

bool take_whether_failure_was_raised() { return has_raised_failure.exchange(false); }

void silence_other_threads() { exiting_thread.store(pthread_self()); }

}  // namespace stretto::adapter
