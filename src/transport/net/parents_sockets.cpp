#include "transport/net/parents_sockets.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <string>

#include "base/epoll.h"

namespace stretto::detail {
namespace {

using Sockets = std::map<int, ino_t>;

std::mutex sockets_mutex;
auto& kept_from_children = *new std::set<const Sockets*>;

ino_t inode_of(int descriptor) {
  struct stat status = {};
  return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

// Whether it is a network socket that is connected or listens.
bool is_in_use(int descriptor) {
  int domain = AF_UNSPEC;
  int listens = 0;
  socklen_t bytes = sizeof(int);
  getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &domain, &bytes);
  if (domain != AF_INET && domain != AF_INET6) return false;
  getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &bytes);
  sockaddr_storage peer{};
  bytes = sizeof peer;
  return listens != 0 || getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &bytes) == 0;
}

Sockets sockets_in_use() {
  Sockets found;
  std::error_code none_without_proc;
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd", none_without_proc)) {
    const int descriptor = std::stoi(link.path().filename());
    if (is_in_use(descriptor)) found[descriptor] = inode_of(descriptor);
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

ParentsSockets::ParentsSockets() {
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { sockets_mutex.lock(); }, [] { sockets_mutex.unlock(); }, let_go_in_child);
  const std::scoped_lock lock(sockets_mutex);
  kept_from_children.insert(&sockets_);
}

ParentsSockets::~ParentsSockets() {
  const std::scoped_lock lock(sockets_mutex);
  kept_from_children.erase(&sockets_);
}

void ParentsSockets::add(int descriptor, ino_t inode) {
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(sockets_mutex);
  sockets_[descriptor] = inode;
}

void ParentsSockets::add_opened_by(const std::function<void()>& open) {
  Sockets before = sockets_in_use();
  open();
  for (const auto& [descriptor, inode] : sockets_in_use()) {
    if (before[descriptor] != inode) add(descriptor, inode);
  }
}

void ParentsSockets::add_polled_by(int epoll) {
  for (const EpollEntry& entry : list_epoll_entries(epoll)) {
    if (is_in_use(entry.descriptor)) add(entry.descriptor, inode_of(entry.descriptor));
  }
}

}  // namespace stretto::detail
