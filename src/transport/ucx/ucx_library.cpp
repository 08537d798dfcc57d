#include "transport/ucx/ucx_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <vector>

#include "base/library.h"

namespace stretto::detail {
namespace {

constexpr std::pair<unsigned, unsigned> kOldestUcx = {1, 13};

// UCX reads these while it is being loaded, and only from the environment. Without them it would
// handle SIGHUP and the signals of faults, patch mmap and munmap, print each lost connection, and
// initialise CUDA. The strings must outlive any thread that is searching the environment.
constexpr auto kLoadSettings =
    std::to_array<const char*>({"UCX_HANDLE_ERRORS=none", "UCX_DEBUG_SIGNO=0", "UCX_MEM_EVENTS=n",
                                "UCX_MEM_MMAP_HOOK_MODE=none", "UCX_MEMTYPE_CACHE=n",
                                "UCX_LOG_LEVEL=fatal", "UCX_MODULES=ib,mlx5,efa"});

// While it lives, the environment also has those of the kLoadSettings that the user has not made.
// It swaps in a new list, because setenv could free the old one under another thread's getenv.
class LoadEnvironment {
 public:
  LoadEnvironment() {
    for (char** entry = original_; entry != nullptr && *entry != nullptr; ++entry) {
      extended_.push_back(*entry);
    }
    for (const std::string_view setting : kLoadSettings) {
      const std::string name(setting.substr(0, setting.find('=')));
      if (std::getenv(name.c_str()) == nullptr)
        extended_.push_back(const_cast<char*>(setting.data()));
    }
    extended_.push_back(nullptr);
    environ = extended_.data();
  }
  // If another thread has called setenv meanwhile, its new list stays.
  ~LoadEnvironment() {
    if (environ == extended_.data()) environ = original_;
  }
  LoadEnvironment(const LoadEnvironment&) = delete;
  LoadEnvironment& operator=(const LoadEnvironment&) = delete;

 private:
  char** original_ = environ;
  std::vector<char*>& extended_ = *new std::vector<char*>;
};

UcxLibrary open_ucx(const std::string& file) {
  UcxLibrary ucx;
  const LoadEnvironment environment;
  const Library library(file, "it needs");
#define STRETTO_FIND_UCP(name) library.find(ucx.api.name, "ucp_" #name);
  STRETTO_UCP_FUNCTIONS(STRETTO_FIND_UCP)
#undef STRETTO_FIND_UCP
  library.find(ucx.status_string, "ucs_status_string");

  unsigned release = 0;
  ucx.api.get_version(&ucx.version.first, &ucx.version.second, &release);
  Dl_info place = {};
  dladdr(reinterpret_cast<void*>(ucx.api.get_version), &place);
  ucx.description = cat("UCX ", ucx.version.first, ".", ucx.version.second, ".", release, " (",
                        place.dli_fname, ")");
  if (ucx.version < kOldestUcx) {
    throw Error(ErrorKind::kSystem,
                cat(ucx.description, " is older than ", kOldestUcx.first, ".", kOldestUcx.second));
  }
  return ucx;
}

// The system's own UCX comes first, because only that knows the machine's RDMA devices. The bundled
// one is tried only if the system's does not load at all. After one that has loaded but is too old,
// it would be linked against that one's libraries.
UcxLibrary find_ucx(const std::string& bundled) {
  const std::string system = "libucp.so.0";
  try {
    return open_ucx(system);
  } catch (const Error&) {
    if (bundled.empty() || dlopen(system.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) throw;
  }
  return open_ucx(bundled);
}

}  // namespace

const UcxLibrary& UcxLibrary::load(const std::string& bundled) {
  static const UcxLibrary& ucx = *new UcxLibrary(find_ucx(bundled));  // Threads use it during exit.
  return ucx;
}

void UcxLibrary::check(ucp::Status status, const char* action) const {
  if (status == ucp::Status::kOk) return;
  throw Error(ErrorKind::kSystem, cat("UCX could not ", action, ": ", status_string(status)));
}

}  // namespace stretto::detail
