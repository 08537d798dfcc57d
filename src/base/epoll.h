#pragma once

#include <cstdint>
#include <vector>

namespace stretto::detail {

// A descriptor that an epoll instance watches, with the arguments that epoll_ctl was given for it.
struct EpollEntry {
  int epoll = -1;
  int descriptor = -1;
  std::uint32_t events = 0;
  std::uint64_t data = 0;

  bool operator==(const EpollEntry&) const = default;
};

// What another library's epoll instance watches, directly or through nested instances.
std::vector<EpollEntry> list_epoll_entries(int epoll);

}  // namespace stretto::detail
