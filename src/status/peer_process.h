#pragma once

// Questions that one process of a job asks another. They bypass groups, so they work whatever state
// a group is in, and they need nothing of the program's threads.

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "base/clock.h"
#include "shm/endpoint.h"

namespace stretto::detail {

// A question is one of these, followed by its argument.
enum class Topic : std::uint8_t {
  kWaits,   // The answer is a KnownWaits.
  kReport,  // The answer is a ProcessReport.
  kJob,     // The answer is a JobReport. Only `stretto doctor` asks it.
  kWatch,   // See watch/protocol.h.
};

inline std::string question_on(Topic topic, std::string_view argument = {}) {
  return static_cast<char>(topic) + std::string(argument);
}

// The processes that a network reaches, by their addresses in it.
class RemoteProcesses {
 public:
  virtual ~RemoteProcesses() = default;

  virtual PendingAnswer ask(int address, const std::string& question) = 0;
  virtual ExitState exit_state_of(int address) const = 0;
  virtual std::string exception_of(int address) = 0;
};

// A process of the job, on this host or on another. No method waits or throws.
class PeerProcess {
 public:
  // A process that cannot be reached.
  PeerProcess() = default;
  explicit PeerProcess(std::shared_ptr<Process> on_host) : on_host_(std::move(on_host)) {}
  PeerProcess(const std::shared_ptr<RemoteProcesses>& network, int address)
      : network_(network), remote_key_(network.get(), address) {}

  bool is_reachable() const { return on_host_ || remote_key_.first != nullptr; }
  // Null if it is on another host.
  const std::shared_ptr<Process>& on_host() const { return on_host_; }
  // Tells the processes on other hosts apart.
  using RemoteKey = std::pair<const void*, int>;
  RemoteKey remote_key() const { return remote_key_; }

  // The answer may never come, if the process is gone or stopped.
  PendingAnswer ask(Topic topic, std::string_view argument = {}) const;
  ExitState exit_state() const;
  // See ProcessStatus::note_exception. Other hosts hear of it when the process leaves a group.
  std::string exception() const;

 private:
  std::shared_ptr<Process> on_host_;
  std::weak_ptr<RemoteProcesses> network_;
  RemoteKey remote_key_ = {nullptr, 0};
};

// Asks several processes, and waits until all that still run have answered or the limit has passed.
// A process that has left an earlier question unanswered is not waited for again until it has
// answered that one, so a stopped process delays only the first survey.
class Survey {
 public:
  // The keys are the caller's own. A process that has no answer, or gives none, is left out.
  std::map<int, std::string> ask(const std::map<int, PeerProcess>& processes, Topic topic,
                                 std::string_view argument, Duration limit);

 private:
  std::map<int, PendingAnswer> overdue_;
};

}  // namespace stretto::detail
