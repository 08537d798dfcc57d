#include "base/errors.h"

#include <cerrno>
#include <new>
#include <system_error>

namespace stretto::detail {

void throw_system_error(std::string_view action, int error_number) {
  std::string reason = std::generic_category().message(error_number);
  if (error_number == EMFILE || error_number == ENFILE || error_number == ETOOMANYREFS) {
    reason = "out of file descriptors (raise `ulimit -n`)";
  } else if (error_number == ENOMEM || error_number == ENOSPC) {
    reason = "out of memory (check the container's limit and `ulimit -v`)";
  } else if (error_number == EFBIG) {
    reason = "out of memory, because shared memory counts against `ulimit -f`";
  }
  throw Error(ErrorKind::kSystem, cat("could not ", action, ": ", reason));
}

Error as_error(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorKind::kSystem, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorKind::kAborted, error.what()};
  } catch (...) {
    return {ErrorKind::kAborted, "unknown exception"};
  }
}

}  // namespace stretto::detail
