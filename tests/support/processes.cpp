#include "support/processes.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "base/clock.h"
#include "base/text.h"
#include "comm/process.h"

namespace stretto::test {
namespace {

template <class Done>
void poll_until(const std::string& what, Done done) {
  const auto deadline = detail::Clock::now() + std::chrono::seconds(120);
  while (!done()) {
    if (detail::Clock::now() > deadline) throw std::runtime_error("hung, waiting for " + what);
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

}  // namespace

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "stretto-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Processes::Processes(int size, const Body& body) : store_(folder_.path()) {
  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    pids_.push_back(fork());
    if (pids_.back() < 0) throw std::runtime_error("cannot fork");
    if (pids_.back() > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::string report;
    try {
      report = body(store_, rank);
    } catch (const std::exception& error) {
      report = error.what();
    }
    detail::finish_exit(detail::ExitState::kClean);
    store_.set(detail::cat("report ", rank), report);
    _exit(0);
  }
}

Processes::~Processes() {
  for (const pid_t pid : pids_) {
    if (pid > 0 && kill(pid, SIGKILL) == 0) waitpid(pid, nullptr, 0);
  }
}

void Processes::signal(int rank, int signal) const {
  if (pids_[rank] > 0) kill(pids_[rank], signal);
}

void Processes::await(const std::string& key) {
  poll_until(key, [&] { return store_.get(key).has_value(); });
}

std::string Processes::report(int rank) {
  int status = 0;
  poll_until(detail::cat("rank ", rank),
             [&] { return waitpid(pids_[rank], &status, WNOHANG) != 0; });
  pids_[rank] = 0;
  if (WIFSIGNALED(status)) return detail::cat("signal ", WTERMSIG(status));
  return store_.get(detail::cat("report ", rank))
      .value_or(detail::cat("exit ", WEXITSTATUS(status)));
}

void sleep_for_ever() {
  for (;;) pause();
}

}  // namespace stretto::test
