#include "torch/sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <set>

namespace stretto::adapter {
namespace {

using Sockets = std::map<int, ino_t>;

std::mutex sockets_mutex;
auto& kept_from_children = *new std::set<const Sockets*>;

ino_t inode_of(int descriptor) {
  struct stat status = {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

Sockets connections() {
  Sockets found;
  std::error_code none_without_proc;
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd", none_without_proc)) {
    const int descriptor = std::stoi(link.path().filename());
    sockaddr_storage peer{};
    socklen_t bytes = sizeof peer;
    const bool connected = getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &bytes) == 0;
    if (connected && peer.ss_family != AF_UNIX) found[descriptor] = inode_of(descriptor);
  }
  return found;
}

// The descriptors' numbers stay taken, since objects in the child still believe that they own them.
void let_go_in_child() {
  const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const Sockets* sockets : kept_from_children) {
    for (const auto& [descriptor, inode] : *sockets) {
      if (inode_of(descriptor) == inode) dup3(nothing, descriptor, O_CLOEXEC);
    }
  }
  close(nothing);
  sockets_mutex.unlock();
}

}  // namespace

ParentsSockets::ParentsSockets(const std::function<void()>& open) {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { sockets_mutex.lock(); }, [] { sockets_mutex.unlock(); }, let_go_in_child);
  const Sockets before = connections();
  open();
  std::ranges::set_difference(connections(), before, std::inserter(sockets_, sockets_.end()));
  for (const auto& [descriptor, inode] : sockets_) fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(sockets_mutex);
  kept_from_children.insert(&sockets_);
}

ParentsSockets::~ParentsSockets() {
  const std::scoped_lock lock(sockets_mutex);
  kept_from_children.erase(&sockets_);
}

}  // namespace stretto::adapter
