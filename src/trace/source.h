#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace stretto::detail::trace {

// A file's content, after any unpacking.
struct Source {
  std::string name;
  // Fills as much of `into` as the file has, and returns that size. Readers should ask for
  // ascending offsets, because going back in an archive is slow.
  std::function<std::size_t(std::uint64_t offset, std::span<char> into)> read;
  bool running = false;  // The process that writes the file is still alive.
};

}  // namespace stretto::detail::trace
