#include "shm/liveness.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>

namespace stretto::detail {

bool Liveness::detects_death() {
  void* list = nullptr;
  std::size_t bytes = 0;
  return syscall(SYS_get_robust_list, 0, &list, &bytes) == 0 && list != nullptr;
}

void Liveness::hold() {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  if (pthread_mutex_init(&mutex_, &attributes) != 0) pthread_mutex_init(&mutex_, nullptr);
  pthread_mutexattr_destroy(&attributes);
  pthread_mutex_lock(&mutex_);
}

void Liveness::let_go() { pthread_mutex_unlock(&mutex_); }

}  // namespace stretto::detail
