#include "shm/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "base/errors.h"
#include "base/machine.h"

namespace stretto::detail {

namespace {

// Reading a hole through the descriptor commits no memory, so only the pages in use are written.
bool overwrite_with_zeros(int file, Range range) {
  const std::vector<std::byte> zeros(page_bytes());
  std::vector<std::byte> page(page_bytes());
  const auto whole_page = static_cast<ssize_t>(page_bytes());
  for (Offset offset = range.offset; offset < range.offset + range.bytes; offset += page_bytes()) {
    const auto at = static_cast<off_t>(offset);
    if (pread(file, page.data(), page.size(), at) != whole_page) return false;
    if (page != zeros && pwrite(file, zeros.data(), zeros.size(), at) != whole_page) return false;
  }
  return true;
}

}  // namespace

Arena::Arena() {
  Descriptor file(memfd_create("stretto", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file) throw_system_error("create shared memory", errno);
  fchmod(file.get(), 0600);
  fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK);
  mapping_ = std::make_shared<Mapping>(std::move(file));
}

Range Arena::allocate(std::size_t bytes, std::size_t committed_bytes) {
  // The kernel does not refuse more memory than there is; it kills a process instead.
  if (committed_bytes >= 16 * kMiB && committed_bytes > obtainable_bytes()) {
    throw_system_error(cat("allocate ", committed_bytes, " bytes of shared memory"), ENOMEM);
  }
  const Range range = take(round_up(std::max<std::size_t>(bytes, 1), page_bytes()));
  try {
    mapping_->at(range.offset);
    mapping_->commit(range.offset, committed_bytes);
  } catch (...) {
    release(range);
    throw;
  }
  return range;
}

Range Arena::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (;; add_extent()) {
    const auto fit = std::find_if(free_.begin(), free_.end(),
                                  [&](const auto& range) { return range.second >= bytes; });
    if (fit == free_.end()) continue;
    const auto [offset, room] = *fit;
    if (room > bytes) free_[offset + bytes] = room - bytes;
    free_.erase(fit);
    return {offset, bytes};
  }
}

void Arena::add_extent() {
  constexpr const char* kAction = "grow shared memory";
  if (extents_ == Mapping::kExtents) throw_system_error(kAction, ENOMEM);
  const Offset end = Mapping::extent_start(extents_ + 1);
  rlimit limit{};  // Growing the file beyond this limit would raise SIGXFSZ.
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < end) {
    throw_system_error(kAction, EFBIG);
  }
  if (ftruncate(mapping_->descriptor(), static_cast<off_t>(end)) != 0) {
    throw_system_error(kAction, errno);
  }
  free_[Mapping::extent_start(extents_)] = Mapping::extent_bytes(extents_);
  ++extents_;
}

void Arena::release(Range range) {
  const int file = mapping_->descriptor();
  const bool is_hole =
      fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(range.offset),
                static_cast<off_t>(range.bytes)) == 0;
  // A range that does not read as zeros cannot be used again.
  if (!is_hole && !overwrite_with_zeros(file, range)) return;
  const std::scoped_lock lock(mutex_);
  const auto join_next = [&](auto first) {
    const auto next = std::next(first);
    if (next != free_.end() && first->first + first->second == next->first &&
        Mapping::extent_of(first->first) == Mapping::extent_of(next->first)) {
      first->second += next->second;
      free_.erase(next);
    }
  };
  const auto added = free_.emplace(range.offset, range.bytes).first;
  join_next(added);
  if (added != free_.begin()) join_next(std::prev(added));
}

}  // namespace stretto::detail
