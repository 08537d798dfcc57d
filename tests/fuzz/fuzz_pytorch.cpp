// Inputs are PyTorch's files: dumps in JSON or as pickles, Kineto traces, execution traces and
// logs. A line of dashes separates the ranks' files.

#include <string_view>

#include "fuzz/use_trace.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  constexpr std::string_view kSeparator = "\n----\n";
  std::vector<std::string> files;
  std::string_view rest(data, size);
  for (auto end = rest.find(kSeparator); end != std::string_view::npos;
       end = rest.find(kSeparator)) {
    files.emplace_back(rest.substr(0, end));
    rest.remove_prefix(end + kSeparator.size());
  }
  files.emplace_back(rest);
  stretto::test::use_as_trace(files);
  return 0;
}
