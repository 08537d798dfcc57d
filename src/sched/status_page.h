#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"
#include "record/record.h"
#include "shm/endpoint.h"
#include "shm/published.h"

namespace stretto::detail {

using Message = Text<4096>;

// What a process that has been blocked for a while is waiting for.
struct WaitState {
  static constexpr std::size_t kMaxItems = 8;
  static constexpr std::size_t kMaxAwaited = 64;

  struct Item {
    std::int32_t any = 0;
    std::int32_t rank = 0;
    std::uint64_t awaited_count = 0;
    std::array<std::uint64_t, kMaxAwaited> awaited{};  // Processes.
    Text<384> call;                                    // With the ranks that it awaits.
  };

  std::uint64_t episode = 0;  // Changes whenever anything moves. Zero: not blocked.
  std::uint64_t poll = 0;     // Counts looks that found nothing to do.
  std::uint64_t alone = 0;    // No other thread of the program could make a call.
  std::uint64_t item_count = 0;
  std::array<Item, kMaxItems> items{};
};

// A deadlock that this process found, for the others in the cycle to report too.
struct DeadlockReport {
  struct Member {
    std::uint64_t process = 0;
    std::uint64_t episode = 0;
  };

  std::array<Member, 64> members{};
  Message cycle;
};

// Where this process's block for a group that is being set up can be found.
struct BootstrapEntry {
  std::uint64_t key = 0;
  std::uint64_t nonce = 0;
  Offset block = 0;
};

// What a process tells its peers about itself.
struct StatusPage {
  static StatusPage& of(const Process& process) {
    return *process.mapping().at<StatusPage>(process.header().status_page);
  }

  SharedRecord record;
  Published<WaitState> wait_state;
  Published<DeadlockReport> deadlock_report;
  std::atomic<bool> named_in_deadlock_report = false;  // Set by the peer that wrote it.
  Published<Message> last_error;
  std::array<Published<BootstrapEntry>, 32> bootstrap_entries;
  std::atomic<std::uint32_t> bootstrap_entries_in_use = 0;  // A bit for each.
};

// Sentences about a process that has not turned up: whether it runs, and what it did last.
std::string describe_process(const Process& process, int rank);

}  // namespace stretto::detail
