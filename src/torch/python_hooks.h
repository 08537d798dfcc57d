#pragma once

namespace stretto::adapter {

// Teaches the runtime about Python's threads, frames and signals.
void serve_python(unsigned long main_thread);

// Lets Ctrl-C also end a wait for a future, which PyTorch does outside our code. Call it only if
// the handler of SIGINT is Python's default, which raises KeyboardInterrupt.
void watch_sigint();

// If the calling thread is handling a Python exception, the peers can quote that.
void note_exception_being_handled();

}  // namespace stretto::adapter
