#include "shm/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "base/errors.h"

namespace stretto::detail {

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

Mapping::~Mapping() {
  for (int extent = 0; extent < kExtents; ++extent) {
    if (std::byte* base = bases_[extent]) munmap(base, extent_bytes(extent));
  }
}

std::byte* Mapping::map(int extent) {
  const std::scoped_lock lock(mutex_);
  if (std::byte* base = bases_[extent]) return base;
  const std::size_t bytes = extent_bytes(extent);
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_.get(),
                    static_cast<off_t>(extent_start(extent)));
  if (base == MAP_FAILED) throw_system_error(cat("map ", bytes, " bytes of shared memory"), errno);
  madvise(base, bytes, MADV_DONTDUMP);  // A core dump would fill in every hole.
  return bases_[extent] = static_cast<std::byte*>(base);
}

void Mapping::make_private() {
  for (int extent = 0; extent < kExtents; ++extent) {
    if (std::byte* base = bases_[extent]) {
      const std::size_t bytes = extent_bytes(extent);
      if (mmap(base, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
               file_.get(), static_cast<off_t>(extent_start(extent))) != MAP_FAILED) {
        madvise(base, bytes, MADV_DONTDUMP);
      }
    }
  }
}

std::optional<Offset> Mapping::find(const std::byte* data, std::size_t bytes) const {
  for (int extent = 0; extent < kExtents; ++extent) {
    const std::byte* base = bases_[extent].load(std::memory_order_acquire);
    const auto distance =
        reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(base);
    const std::size_t room = extent_bytes(extent);
    if (base != nullptr && distance < room && bytes <= room - distance) {
      return extent_start(extent) + distance;
    }
  }
  return std::nullopt;
}

void Mapping::commit(Offset offset, std::size_t bytes) {
  // This goes in steps, because a signal undoes the whole of the step that it interrupts.
  constexpr std::size_t kStepBytes = 2 * kMiB;
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t step = std::min(bytes - done, kStepBytes);
    if (fallocate(file_.get(), 0, static_cast<off_t>(offset + done), static_cast<off_t>(step)) ==
        0) {
      done += step;
    } else if (errno != EINTR) {
      throw_system_error(cat("allocate ", bytes, " bytes of shared memory"), errno);
    }
  }
}

void LazyRange::grow(std::size_t bytes) {
  const std::size_t target = std::min(std::max(std::bit_ceil(bytes), page_bytes()), bytes_);
  mapping_->commit(offset_ + committed_, target - committed_);
  committed_ = target;
}

}  // namespace stretto::detail
