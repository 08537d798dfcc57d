#include "base/system.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <future>
#include <limits>
#include <string>
#include <system_error>
#include <vector>

#include "base/errors.h"

namespace stretto::detail {
namespace {

std::atomic<int> own_threads = 0;

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

std::uint64_t random_id() {
  std::uint64_t id = 0;
  while (id == 0) {
    if (getrandom(&id, sizeof id, 0) < 0 && errno != EINTR) {
      throw_system_error("get random bytes", errno);
    }
  }
  return id;
}

BlockedSignals::BlockedSignals() {
  sigset_t blocked;
  sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
}

BlockedSignals::~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

std::thread start_thread(const char* name, std::function<void()> body) {
  const BlockedSignals inherited_by_the_thread;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      ++own_threads;
      body();
      --own_threads;
    });
  } catch (const std::system_error& error) {
    throw_system_error("start a thread (check `ulimit -u` and `ulimit -v`)", error.code().value());
  }
}

void require_descriptors(int count) {
  std::vector<Descriptor> opened;
  for (int i = 0; i < count; ++i) {
    if (!opened.emplace_back(eventfd(0, EFD_CLOEXEC))) {
      throw_system_error(cat("reserve ", count, " descriptors"), errno);
    }
  }
}

// Each thread starts the next, so that all of them exist at the same time.
void require_threads(int count) {
  if (count == 0) return;
  std::packaged_task<void()> start_the_rest([count] { require_threads(count - 1); });
  start_thread("stretto-probe", [&] { start_the_rest(); }).join();
  start_the_rest.get_future().get();
}

void count_library_threads(int change) { own_threads += change; }

int program_threads() {
  const int own = own_threads;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    int threads = 0;
    if (word == "Threads:" && status >> threads) return threads - own;
  }
  return std::numeric_limits<int>::max();
}

int ForkGuard::forks = 0;

ForkGuard::ForkGuard() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    ++forks;
    own_threads = 0;
  });
}

}  // namespace stretto::detail
