#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "base/text.h"
#include "record/record.h"
#include "shm/endpoint.h"
#include "shm/published.h"
#include "shm/published_text.h"

namespace stretto::detail {

// What a process that has been blocked for a while is waiting for.
struct WaitState {
  std::uint64_t episode = 0;  // Changes whenever anything moves. It is zero when not blocked.
  std::uint64_t polls = 0;    // Counts the polls that found nothing to do.
  std::uint64_t alone = 0;    // Not zero if no other thread of the program could make a call.
  TextLocation calls;         // The blocked calls, as blocked_call.cpp encodes them.
};

// A deadlock that this process found, for the others in the cycle to report too.
struct DeadlockReport {
  struct Member {
    std::uint64_t process = 0;
    std::uint64_t episode = 0;
  };

  std::array<Member, 64> members{};
  Text<4096> cycle;
};

// Where this process's block for a subgroup that is being set up can be found.
struct BootstrapEntry {
  std::uint64_t key = 0;
  std::uint64_t nonce = 0;
  Offset block = 0;
};

// What a process tells the other processes on its host about itself. It is in the process's arena.
struct StatusPage {
  static StatusPage& of(const Process& process) {
    return *process.mapping().at<StatusPage>(process.header().status_page);
  }

  SharedRecord record;
  Published<WaitState> wait_state;
  Published<DeadlockReport> deadlock_report;
  std::atomic<bool> named_in_deadlock_report = false;  // Set by the peer that wrote the report.
  Published<Text<4096>> last_error;
  std::array<Published<BootstrapEntry>, 32> bootstrap_entries;
  std::atomic<std::uint32_t> bootstrap_entries_in_use = 0;  // A bit for each entry.
};

// The writer of this process's StatusPage. Any thread may use it.
class ProcessStatus {
 public:
  explicit ProcessStatus(ShmEndpoint& endpoint);

  ShmEndpoint& endpoint() { return endpoint_; }
  StatusPage& page() { return page_; }
  Record& record() { return record_; }

  void set_last_error(const std::string& message);

  // One waiting thread at a time publishes what the process awaits. This returns false if another
  // is doing so; otherwise the caller may use `publish_wait` until it calls `withdraw_wait`.
  bool try_claim_wait() { return !wait_is_claimed_.exchange(true); }
  void publish_wait(WaitState state, std::string_view calls);
  void withdraw_wait();

  // A cycle of waits that another thread could still break. A timeout's message repeats it.
  std::string suspected_cycle();
  void set_suspected_cycle(const std::string& cycle);

 private:
  ShmEndpoint& endpoint_;
  StatusPage& page_;
  Record record_{page_.record};
  std::atomic<bool> wait_is_claimed_ = false;
  PublishedText blocked_calls_{endpoint_.arena()};

  std::mutex mutex_;
  std::string suspected_cycle_;
};

}  // namespace stretto::detail
