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

// Where peers find a process's record.
struct SharedRecord {
  // The newest first; empty if there has been none.
  std::string last_calls(int count);

  Published<Text<4096>> file;  // If there is one, the ring is there and not here.
  std::uint64_t places = 0;
  alignas(kCacheLineBytes) std::array<record::Slot, 64> slots{};
};

// The calls of this process: a ring in the arena, or under STRETTO_TRACE a longer one in a file.
//
// A writer takes places with one atomic addition, and fills their slots with relaxed stores. The
// stamp in each slot is a hash of its place and its content, so a reader needs no ordering: a slot
// that is half written, overwritten, or left over from the lap before fails the check (but for a
// chance of 2^-56) and is passed over. Nothing is ever updated in place; later news of a call is
// another slot. That holds for a process that is killed, and for a file that is copied while it
// runs.
class Record {
 public:
  explicit Record(SharedRecord& shared)
      : shared_(shared), in_arena_{&shared.places, shared.slots.data(), shared.slots.size() - 1} {}
  ~Record();
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;

  // A Communicator calls it when it has posted a call. `signature` has a global root. It starts
  // with a seq_cst fence, which on x86 comes free with taking a place.
  void start_after_fence(const Call& call, Signature signature, std::uint64_t count,
                         std::uint64_t number, const record::Label& group) {
    const Ring& ring = *ring_.load(std::memory_order_acquire);
    const std::uint64_t place = ring.take(1);
#if !defined(__x86_64__)
    std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
    const std::uint64_t back = call.entry != 0 ? place + 1 - call.entry : 0;
    const auto label = std::bit_cast<std::array<std::uint64_t, 3>>(group);
    ring.write(place, record::Kind::kStart,
               {signature.word(), count, number, back << 32 | static_cast<std::uint32_t>(call.tag),
                label[0], label[1], label[2]});
    if (call.entry != 0 && call.queued) add(record::Kind::kBegin, call.entry);
  }

  // Moves the ring into a new file, unless that has been tried. False if there is no file.
  bool keep(const Settings& settings, std::uint64_t group, int rank);

  // It counts only before there is a file.
  void note_host_offset(Duration offset);

  // The rest is for the file. These do nothing without one.
  void note_exit_state(ExitState exit_state);
  void note_error(const std::string& message);

  // Empty if there is no room for more names.
  std::optional<std::uint32_t> name_channel(std::uint64_t group, std::span<const int> ranks,
                                            int own_place, const std::string& name,
                                            std::string_view stream);
  // Sets the time, and returns the call's entry.
  [[gnu::always_inline]] std::uint64_t issue(record::Issue issue,
                                             std::span<const std::uint64_t> more = {}) {
    issue.time = clock_.nanoseconds();
    const std::uint64_t place = in_file_.take(1 + divide_up(more.size(), kWords));
    in_file_.write(place, record::Kind::kIssue, issue.words());
    if (!more.empty()) write_more(place + 1, more);
    return place + 1;
  }

  // Writes a record::Event.
  void add(record::Kind kind, std::uint64_t entry, int source = -1,
           std::optional<ErrorKind> error = {}) {
    const auto time = static_cast<std::uint64_t>(clock_.nanoseconds());
    in_file_.write(in_file_.take(1), kind,
                   {time, entry, static_cast<std::uint64_t>(source),
                    error ? static_cast<std::uint64_t>(*error) + 1 : 0});
  }

 private:
  static constexpr std::size_t kWords = record::Words().size();

  struct Ring {
    std::uint64_t take(std::uint64_t count) const {
      return std::atomic_ref(*places).fetch_add(count);
    }

    [[gnu::always_inline]] void write(std::uint64_t place, record::Kind kind,
                                      const record::Words& words) const {
      record::Slot& slot = slots[place & mask];
#pragma GCC unroll 7
      for (std::size_t i = 0; i < words.size(); ++i) {
        std::atomic_ref(slot.words[i]).store(words[i], std::memory_order_relaxed);
      }
      std::atomic_ref(slot.stamp).store(stamp_of(kind, place, words), std::memory_order_relaxed);
      __builtin_prefetch(&slots[(place + 16) & mask], 1);
    }

    std::uint64_t* places = nullptr;
    record::Slot* slots = nullptr;
    std::uint64_t mask = 0;
  };

  void write_more(std::uint64_t place, std::span<const std::uint64_t> more);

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
  bool names_full_ = false;
};

}  // namespace stretto::detail
