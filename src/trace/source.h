#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace stretto::detail::trace {

// A file's content, after any unpacking.
struct Source {
  std::string name;
  // Fills as much as there is. Offsets mostly ascend, since going back in an archive is slow.
  std::function<std::size_t(std::uint64_t offset, std::span<char> into)> read;
  bool running = false;  // Its writer is alive.
};

}  // namespace stretto::detail::trace
