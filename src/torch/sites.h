#pragma once

// The call sites and stacks of a Python program. Nothing here waits for the GIL, except a thread's
// first call, which looks up its name.

#include <pthread.h>

#include <functional>
#include <string>

#include "call/site.h"

namespace stretto::adapter {

// The innermost frame outside PyTorch, and the thread that it is on. That is the calling thread,
// unless that is one of autograd's, which works for the main thread.
struct CallOrigin {
  detail::Site site;
  detail::Issuer issuer = detail::Issuer::kProgram;
  pthread_t thread = pthread_self();
};
CallOrigin origin_of_call();

// The result tells any thread whether the calling one is still in the Python statement that it is
// in now. It is always true for a thread without Python frames.
std::function<bool()> track_statement();

// See LanguageHooks::describe_stacks.
std::string describe_python_stacks();

// The id of Python's main thread, which is also its pthread_t.
unsigned long main_thread_id();
void set_main_thread_id(unsigned long id);
// The name of a thread that has made a call, or nothing.
std::string name_of_calling_thread(unsigned long id);

}  // namespace stretto::adapter
