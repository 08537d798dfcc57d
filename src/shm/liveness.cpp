#include "shm/liveness.h"

namespace stretto::detail {
namespace {

bool make_robust(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  const bool made = pthread_mutex_init(&mutex, &attributes) == 0;
  pthread_mutexattr_destroy(&attributes);
  return made;
}

}  // namespace

bool Liveness::detects_death() {
  pthread_mutex_t probe;
  return make_robust(probe) && pthread_mutex_destroy(&probe) == 0;
}

void Liveness::hold() {
  if (!make_robust(mutex_)) pthread_mutex_init(&mutex_, nullptr);
  pthread_mutex_lock(&mutex_);
}

void Liveness::let_go() { pthread_mutex_unlock(&mutex_); }

}  // namespace stretto::detail
