#pragma once

#include <sys/socket.h>

#include <string>

namespace stretto::detail {

// An IP address and a port, both numeric.
struct SocketAddress {
  static SocketAddress of(const sockaddr* address);

  std::string host = {};
  std::string port = {};
};

// These take the name or a numeric address of one of this host's network interfaces. They return
// their argument if there is no such interface.
std::string address_of_interface(const std::string& interface);
std::string name_of_interface(const std::string& interface);

}  // namespace stretto::detail
