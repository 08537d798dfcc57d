#include "base/host.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "base/text.h"

namespace stretto::detail {

HostIdentity identify_host(const Settings& settings, int global_rank) {
  Text<256> name;
  gethostname(name.bytes.data(), name.bytes.size() - 1);
  std::string kernel;
  if (!std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), kernel)) kernel = name.view();
  struct stat network = {};
  stat("/proc/thread-self/ns/net", &network);
  const std::vector<std::string>& names = settings.pretend_hosts;
  const std::string pretended = names.empty() ? "" : names[global_rank % names.size()];
  return {hash_of(cat(kernel, "/", network.st_ino, "/", pretended)),
          names.empty() ? std::string(name.view()) : pretended};
}

}  // namespace stretto::detail
