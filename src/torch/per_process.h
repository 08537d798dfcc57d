#pragma once

#include <pthread.h>

#include <new>

namespace stretto::adapter {

// The process's one object of this type. It is never destroyed, because threads may use it while
// the process exits. A forked child gets a new one: the parent's describes threads that the child
// does not have, and one of those may have held its mutex.
template <class T>
T& per_process() {
  static T* const object = [] {
    pthread_atfork(nullptr, nullptr, [] { new (&per_process<T>()) T; });
    return new T;
  }();
  return *object;
}

}  // namespace stretto::adapter
