#include "base/settings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <string>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail {
namespace {

// Trimmed and in lower case; empty when unset.
std::string variable(const char* name) {
  const char* raw = std::getenv(name);
  std::string value = raw != nullptr ? raw : "";
  constexpr const char* kBlanks = " \t\r\n";
  value.erase(value.find_last_not_of(kBlanks) + 1);
  value.erase(0, value.find_first_not_of(kBlanks));
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return value;
}

std::optional<Duration> read_timeout() {
  const std::string value = variable("STRETTO_TIMEOUT");
  if (value.empty()) return std::nullopt;
  if (value == "none") return kForever;
  double number = 0;
  const char* end = value.data() + value.size();
  if (std::from_chars(value.data(), end, number).ptr != end || !(number > 0)) {
    reject("STRETTO_TIMEOUT is ", quote(value),
           ", but must be a positive number of seconds or none");
  }
  const std::chrono::duration<double> timeout(number);
  return timeout < kForever ? std::chrono::duration_cast<Duration>(timeout) : kForever;
}

bool read_switch(const char* name, bool if_unset = false) {
  const std::string value = variable(name);
  if (value.empty()) return if_unset;
  if (value == "1" || value == "true" || value == "yes" || value == "on") return true;
  if (value == "0" || value == "false" || value == "no" || value == "off") return false;
  reject(name, " is ", quote(value), ", but must be 1 or 0");
}

std::size_t read_trace_bytes() {
  constexpr std::size_t kMaxMiB = 16384;
  const std::string value = variable("STRETTO_TRACE_MIB");
  std::size_t mib = value.empty() ? 64 : 0;
  const char* end = value.data() + value.size();
  if (std::from_chars(value.data(), end, mib).ptr != end || mib < 1 || mib > kMaxMiB) {
    reject("STRETTO_TRACE_MIB is ", quote(value), ", but must be a whole number from 1 to ",
           kMaxMiB);
  }
  return mib * kMiB;
}

std::vector<std::string> read_pretend_hosts() {
  const std::string value = variable("STRETTO_PRETEND_HOSTS");
  std::vector<std::string> names;
  std::istringstream in(value);
  for (std::string name; std::getline(in >> std::ws, name, ',');)
    names.push_back(name.erase(name.find_last_not_of(' ') + 1));
  if (names.size() == 1 || std::ranges::count(names, "") > 0) {
    reject("STRETTO_PRETEND_HOSTS is ", quote(value),
           ", but must list a host's name for each rank, such as a,a,b,b");
  }
  return names;
}

NetworkChoice read_network() {
  const std::string value = variable("STRETTO_NETWORK");
  if (value.empty()) return NetworkChoice::kAny;
  if (value == "ucx") return NetworkChoice::kUcx;
  if (value == "gloo") return NetworkChoice::kGloo;
  reject("STRETTO_NETWORK is ", quote(value), ", but must be ucx or gloo");
}

}  // namespace

Settings Settings::read() {
  const char* trace = std::getenv("STRETTO_TRACE");
  return {.timeout = read_timeout(),
          .loose_dtypes = read_switch("STRETTO_LOOSE_DTYPES"),
          .trace = trace != nullptr ? trace : "",
          .trace_bytes = read_trace_bytes(),
          .pretend_hosts = read_pretend_hosts(),
          .cuda_kernels = read_switch("STRETTO_CUDA_KERNELS"),
          .network = read_network(),
          .cross_memory = read_switch("STRETTO_CMA", /*if_unset=*/true)};
}

}  // namespace stretto::detail
