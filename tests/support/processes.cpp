#include "support/processes.h"

#include <sys/prctl.h>
#include <sys/socket.h>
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

std::string a_host_each(int ranks) {
  std::string names = "0";
  for (int rank = 1; rank < ranks; ++rank) names += detail::cat(",", rank);
  return names;
}

int count_tcp_connections() {
  int count = 0;
  for (const auto& link : std::filesystem::directory_iterator("/proc/self/fd")) {
    sockaddr_storage peer{};
    socklen_t bytes = sizeof peer;
    getpeername(std::stoi(link.path().filename()), reinterpret_cast<sockaddr*>(&peer), &bytes);
    if (peer.ss_family == AF_INET || peer.ss_family == AF_INET6) ++count;
  }
  return count;
}

int count_threads() {
  return static_cast<int>(
      std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}));
}

}  // namespace stretto::test
