#pragma once

namespace stretto::adapter {

// Teaches the runtime about Python's threads and signals. With `watch_sigint`, Ctrl-C also ends a
// wait for a future, which PyTorch does outside our code; it must then mean KeyboardInterrupt.
void serve_python(unsigned long main_thread, bool watch_sigint);

}  // namespace stretto::adapter
