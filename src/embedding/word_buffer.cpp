#include "embedding/word_buffer.h"

#include <sys/mman.h>

#include <bit>
#include <cerrno>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail::embedding {

std::vector<WordBuffer> allocate_buffers(Heap& heap, std::span<const std::size_t> words) {
  std::size_t total = 0;
  for (const std::size_t count : words) total += padded(count);
  if (total == 0) return std::vector<WordBuffer>(words.size());
  // Sizes vary from batch to batch. Rounding them to eight size classes for each power of two lets
  // the heap reuse the ranges that earlier batches have freed.
  const std::shared_ptr<void> owner =
      heap.allocate(sizeof(float) * round_up(total, std::bit_floor(total) / 8));
  std::vector<WordBuffer> buffers;
  auto* next = static_cast<std::byte*>(owner.get());
  for (const std::size_t count : words) {
    buffers.push_back({owner, next, count});
    next += sizeof(float) * padded(count);
  }
  return buffers;
}

WordBuffer allocate_table(std::size_t words) {
  if (words == 0) return {};
  const std::size_t bytes = words * sizeof(float);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw_system_error(cat("allocate ", bytes, " bytes for a table"), errno);
  madvise(data, bytes, MADV_HUGEPAGE);
  return {
      {data, [bytes](void* start) { munmap(start, bytes); }}, static_cast<std::byte*>(data), words};
}

}  // namespace stretto::detail::embedding
