#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/quick_clock.h"
#include "base/settings.h"
#include "record/format.h"
#include "shm/liveness.h"
#include "shm/published.h"

namespace stretto::detail {

struct LastCalls {
  std::string text;  // The newest comes first. It is empty if there has been none.
  std::uint16_t newest_site = 0;
};

// Where peers find a process's record.
struct SharedRecord {
  LastCalls last_calls(int count);

  Published<Text<4096>> file;  // The path of the record's file. If set, `slots` is unused.
  std::uint64_t positions = 0;
  alignas(kCacheLineBytes) std::array<record::Slot, 64> slots{};
};

// The calls of this process: a ring in the arena, or under STRETTO_TRACE a longer one in a file.
//
// A writer takes positions with one atomic addition, and fills their slots with relaxed stores. The
// stamp in each slot is a hash of its position and its content, so a reader needs no ordering: a
// slot that is half written, overwritten, or left over from the lap before fails the check (but for
// a chance of 2^-56) and is passed over. Nothing is ever updated in place; later news of a call is
// another slot. That holds for a process that is killed, and for a file that is copied while it
// runs.
class Record {
 public:
  explicit Record(SharedRecord& shared)
      : shared_(shared),
        in_arena_{&shared.positions, shared.slots.data(), shared.slots.size() - 1} {}
  ~Record();
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;

  // Notes that a call has been posted. `signature` has a global root.
  void log_start(const Call& call, Signature signature, std::uint64_t count, std::uint64_t number,
                 const record::Label& group) {
    const Ring& ring = *ring_.load(std::memory_order_acquire);
    const std::uint64_t position = ring.take(1);
    const std::uint64_t back = call.entry != 0 ? position + 1 - call.entry : 0;
    const auto label = std::bit_cast<std::array<std::uint64_t, 3>>(group);
    ring.write(position, record::Kind::kStart,
               {signature.word(), count, std::uint64_t{call.site.index()} << 48 | number,
                back << 32 | static_cast<std::uint32_t>(call.tag), label[0], label[1], label[2]});
    if (call.entry != 0 && call.queued) add(record::Kind::kBegin, call.entry);
  }

  // Moves the ring into a new file, unless that has been tried. False if there is no file.
  bool keep(const Settings& settings, std::uint64_t group, int rank);

  // Sets the offset of this host's clock from the first host's. It has no effect once there is a
  // file.
  void note_host_offset(Duration offset);

  // The rest is for the file. These four do nothing if there is none.
  // The span ends now. `begin` is a time on CLOCK_MONOTONIC.
  void add_span(std::string_view label, Duration begin);
  void name_sites();
  void note_exit_state(ExitState exit_state);
  void note_error(const std::string& message);

  // Adds a group's stream to the file, and returns its number, or nothing if there is no room for
  // more names.
  std::optional<std::uint32_t> name_channel(std::uint64_t group, std::span<const int> ranks,
                                            int own_rank, const std::string& name,
                                            std::string_view stream);
  // Sets the time if that is zero, and returns the call's entry.
  [[gnu::always_inline]] std::uint64_t issue(record::Issue issue,
                                             std::span<const std::uint64_t> more = {}) {
    if (issue.time == 0) issue.time = clock_.nanoseconds();
    const std::uint64_t position = in_file_.take(1 + divide_up(more.size(), kWords));
    in_file_.write(position, record::Kind::kIssue, issue.words());
    if (!more.empty()) write_more(position + 1, more);
    return position + 1;
  }

  // Writes a record::Event. By default it has happened just now.
  void add(record::Kind kind, std::uint64_t entry, int source = -1,
           std::optional<ErrorKind> error = {}, std::int64_t when = 0) {
    const auto time = static_cast<std::uint64_t>(when != 0 ? when : clock_.nanoseconds());
    in_file_.write(in_file_.take(1), kind,
                   {time, entry, static_cast<std::uint64_t>(source),
                    error ? static_cast<std::uint64_t>(*error) + 1 : 0});
  }

 private:
  static constexpr std::size_t kWords = record::Words().size();

  struct Ring {
    std::uint64_t take(std::uint64_t count) const {
      return std::atomic_ref(*positions).fetch_add(count);
    }

    [[gnu::always_inline]] void write(std::uint64_t position, record::Kind kind,
                                      const record::Words& words) const {
      record::Slot& slot = slots[position & mask];
#pragma GCC unroll 7
      for (std::size_t i = 0; i < words.size(); ++i) {
        std::atomic_ref(slot.words[i]).store(words[i], std::memory_order_relaxed);
      }
      std::atomic_ref(slot.stamp).store(stamp_of(kind, position, words), std::memory_order_relaxed);
      __builtin_prefetch(&slots[(position + 16) & mask], 1);
    }

    std::uint64_t* positions = nullptr;
    record::Slot* slots = nullptr;
    std::uint64_t mask = 0;
  };

  void write_more(std::uint64_t position, std::span<const std::uint64_t> more);
  // These need the mutex.
  bool append_name(const record::ChannelName& head, std::string_view rest, std::size_t limit);
  void append_new_sites();

  [[gnu::tls_model("initial-exec")]] static constinit thread_local QuickClock clock_;

  SharedRecord& shared_;
  Ring in_arena_;
  Ring in_file_;
  std::atomic<const Ring*> ring_ = &in_arena_;

  std::mutex mutex_;
  Duration host_offset_{};
  bool tried_ = false;
  record::FileHeader* header_ = nullptr;
  std::uint32_t channels_ = 0;
  std::size_t sites_ = 1;
  bool names_full_ = false;
};

}  // namespace stretto::detail
