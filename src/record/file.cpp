#include "record/file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <filesystem>
#include <iomanip>

#include "base/errors.h"
#include "base/system.h"
#include "shm/liveness.h"

namespace stretto::detail {
namespace {

// The upper half of a group's id is the second in which the group was made.
std::string run_name(std::uint64_t group) {
  const auto second = static_cast<std::time_t>(group >> 32);
  std::tm time{};
  gmtime_r(&second, &time);
  return cat("run-", std::put_time(&time, "%Y%m%d-%H%M%S"), "-", std::hex, std::setfill('0'),
             std::setw(8), group & 0xffffffff);
}

// Writing to a mapped block that the disk has no room for would raise SIGBUS. Returns an errno.
int reserve_blocks(const Descriptor& file, std::size_t bytes) {
  rlimit limit{};  // Growing the file beyond this limit would raise SIGXFSZ.
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) return EFBIG;
  if (int flags = 0; ioctl(file.get(), FS_IOC_GETFLAGS, &flags) == 0) {
    flags |= FS_NOCOW_FL;  // Otherwise Btrfs would need new blocks whenever the ring wraps.
    ioctl(file.get(), FS_IOC_SETFLAGS, &flags);
  }
  return posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
}

}  // namespace

RecordFile create_record_file(const Settings& settings, std::uint64_t group, int rank) {
  const auto folder = std::filesystem::absolute(settings.trace) / run_name(group);
  const std::string path = folder / cat("rank-", rank, ".stretto");
  std::error_code ignored;  // If this fails, so does opening the file.
  std::filesystem::create_directories(folder, ignored);
  const Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) throw_system_error(cat("create ", path), errno);

  // The mapping keeps the lock, which tells readers that this process lives. Forked children
  // inherit neither the mapping nor the lock. A reader may be testing the lock just now, hence the
  // retries.
  for (int tries = 0;
       tries < 100 && flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; ++tries) {
    usleep(1000);
  }

  const std::size_t slots = std::bit_floor(settings.trace_bytes / sizeof(record::Slot));
  const std::size_t bytes = record_file_bytes(slots);
  const int refusal = reserve_blocks(file, bytes);
  void* const start = refusal == 0
                          ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0)
                          : MAP_FAILED;
  if (start == MAP_FAILED) {
    const int cause = refusal != 0 ? refusal : errno;
    unlink(path.c_str());
    throw Error(ErrorKind::kSystem, cat("could not take ", bytes / kMiB, " MiB for ", path, ": ",
                                        std::generic_category().message(cause)));
  }
  madvise(start, bytes, MADV_DONTFORK);
#ifdef MADV_POPULATE_WRITE
  madvise(static_cast<std::byte*>(start) + record_file_bytes(0), bytes - record_file_bytes(0),
          MADV_POPULATE_WRITE);
#endif

  auto* header = new (start) record::FileHeader{};
  header->version = record::kVersion;
  header->rank = rank;
  header->slots = slots;
  header->names_bytes = record::kNamesBytes;
  header->wall_offset = (time_on(CLOCK_REALTIME) - time_on(CLOCK_MONOTONIC)).count();
  header->exit_state = static_cast<std::uint64_t>(ExitState::kKilled);
  gethostname(header->host.bytes.data(), header->host.bytes.size() - 1);
  record::kMagic.copy(header->magic.data(), header->magic.size());
  return {path, header};
}

void unmap_record_file(record::FileHeader& header) {
  munmap(&header, record_file_bytes(header.slots));
}

}  // namespace stretto::detail
