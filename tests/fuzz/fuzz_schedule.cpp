#include <cstdlib>

#include "pipeline/csv.h"
#include "stretto/error.h"

// Whatever is read must come back the same when it is written and read again.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace stretto::detail::pipeline;
  std::string written;
  try {
    written = write_csv(read_csv({data, size}));
  } catch (const stretto::Error&) {
    return 0;
  }
  if (write_csv(read_csv(written)) != written) std::abort();
  return 0;
}
