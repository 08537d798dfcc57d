#include "base/interfaces.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>

#include <array>
#include <memory>

namespace stretto::detail {
namespace {

struct Interface {
  std::string name;
  std::string address;
};

Interface find_interface(const std::string& name_or_address) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) list = nullptr;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    Interface found = {entry->ifa_name, SocketAddress::of(entry->ifa_addr).host};
    if (found.name == name_or_address || found.address == name_or_address) return found;
  }
  return {name_or_address, name_or_address};
}

}  // namespace

SocketAddress SocketAddress::of(const sockaddr* address) {
  const socklen_t bytes =
      address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(address, bytes, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

std::string address_of_interface(const std::string& interface) {
  return find_interface(interface).address;
}

std::string name_of_interface(const std::string& interface) {
  return find_interface(interface).name;
}

}  // namespace stretto::detail
