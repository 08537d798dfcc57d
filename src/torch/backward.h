#pragma once

// What the autograd engine tells about a call that is made during backward.

#include <pthread.h>

#include <functional>
#include <vector>

#include "sched/language_hooks.h"

namespace stretto::adapter {

// The id of the backward that the calling thread works on, or -1.
int current_backward();

// Whether the calling thread is where DDP reduces: in a hook of a parameter's gradient, or in one
// of the callbacks at the end of backward.
bool is_where_ddp_reduces();

// DDP waits for its futures in C++, at the end of backward, where Stretto does not see it. So a
// call that is made during backward says here that it may be waited for then.
struct WaitAtEndOfBackward {
  detail::WaitingThreads::Calls calls;
  std::function<void()> on_begin;
  std::function<bool()> is_unfinished;
};
void expect_wait_at_end_of_backward(WaitAtEndOfBackward wait);

// The threads that have come to the end of a backward, in which a call of this kind was made that
// is still unfinished.
std::vector<pthread_t> threads_at_end_of_backward(detail::WaitingThreads::Calls calls);

}  // namespace stretto::adapter
