#include "base/epoll.h"

#include <fstream>
#include <string>

#include "base/text.h"

namespace stretto::detail {

// The kernel lists each entry as "tfd: 5 events: 19 data: 7f3a…", the last two in hexadecimal.
std::vector<EpollEntry> list_epoll_entries(int epoll) {
  std::vector<EpollEntry> entries;
  std::ifstream info(cat("/proc/self/fdinfo/", epoll));
  for (std::string word; info >> word;) {
    if (word != "tfd:") continue;
    EpollEntry entry = {.epoll = epoll};
    info >> std::dec >> entry.descriptor >> word >> std::hex >> entry.events >> word >> entry.data;
    if (!info) break;
    entries.push_back(entry);
    const std::vector<EpollEntry> nested = list_epoll_entries(entry.descriptor);
    entries.insert(entries.end(), nested.begin(), nested.end());
  }
  return entries;
}

}  // namespace stretto::detail
