#include "shm/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace stretto::detail {

void Doorbell::sleep(std::uint32_t rings, Sleepers as, Duration limit) {
  const Duration until = Clock::now().time_since_epoch() + limit;
  const auto whole = std::chrono::floor<std::chrono::seconds>(until);
  const timespec deadline = {.tv_sec = whole.count(), .tv_nsec = (until - whole).count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT_BITSET, rings, &deadline, nullptr, unsigned{as});
}

void Doorbell::ring(Sleepers whom) {
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, unsigned{whom});
}

}  // namespace stretto::detail
