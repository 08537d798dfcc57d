#pragma once

// The layout of the call record, in the arena and on disk. docs/formats.md describes it. Files of
// every earlier version must stay readable: give any change a new version. Version 2 uses only bits
// and entries that are zero or absent in version 1, so one reader serves both.

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "base/numbers.h"
#include "base/text.h"
#include "call/call.h"

namespace stretto::detail::record {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::string_view kMagic = "STRETTO\n";
inline constexpr std::uint32_t kVersion = 2;
inline constexpr std::size_t kHeaderBytes = 4096;
inline constexpr std::size_t kNamesBytes = 4 * kMiB - kHeaderBytes;

// A file is this, the names of its channels and sites, and a ring of slots.
struct FileHeader {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::int32_t rank;
  std::uint64_t slots;
  std::uint64_t names_bytes;
  std::uint64_t names_used;
  std::int64_t wall_offset;  // From the clock of the slots to the host's time since 1970.
  std::int64_t host_offset;  // From there to the time of the first rank's host.
  std::uint64_t exit_state;  // The ExitState that the process has if it vanishes now.
  std::uint64_t positions;   // The positions taken so far. Position p is in slot p % slots.
  Text<64> host;
  Text<2048> first_error;
};

// The ranks of the group follow as int32, then its name and the stream's, and zeros to a whole
// word. An entry whose `size` is zero names a call site instead: `group` is the site's index,
// `own_rank` its Issuer, the name its place, and the stream's name its caller, a newline and its
// thread.
struct ChannelName {
  std::uint64_t group;  // The same on all ranks.
  std::uint32_t size;
  std::uint32_t own_rank;
  std::uint32_t name_bytes;
  std::uint32_t stream_bytes;
};

enum class Kind : std::uint8_t { kStart = 1, kIssue, kMore, kBegin, kEnd, kWait, kSpan };

using Words = std::array<std::uint64_t, 7>;
using Label = Text<24>;

// A call has been posted. It is the only kind in the arena, and what error messages read.
struct Start {
  Signature signature;  // With a global root.
  std::uint64_t count;
  std::uint64_t number : 48;
  std::uint64_t site : 16;
  std::int32_t tag;
  std::uint32_t issue_before;  // How many positions back its Issue is; zero if there is none.
  Label group;
};

// A call has been issued. Its lists follow in kMore slots: the input's and output's splits and
// shapes, and the label.
struct Issue {
  enum Flags : std::uint8_t {
    kBlocking = 1,
    // These two are for calls that another backend carries.
    kNoSplits = 2,  // The splits are unknown.
    kNoEnd = 4,     // Nothing tells when the call ends, so its kEnd slot is written at its issue.
  };

  // The same as a bit_cast, but built in registers. Writing the narrow fields to memory and reading
  // them back as whole words would stall the CPU's store forwarding.
  Words words() const {
    return {static_cast<std::uint64_t>(time),
            signature.word(),
            in,
            out,
            std::uint64_t{channel} << 32 | static_cast<std::uint32_t>(tag),
            std::bit_cast<std::uint64_t>(lengths),
            std::uint64_t{part} << 32 | std::uint64_t{site} << 16 | std::uint64_t{flags} << 8 |
                label_bytes};
  }

  std::int64_t time;
  Signature signature;
  std::uint64_t in;  // The elements of all segments together.
  std::uint64_t out;
  std::int32_t tag;
  std::uint32_t channel;
  std::array<std::uint16_t, 4> lengths;
  std::uint8_t label_bytes;
  std::uint8_t flags;
  std::uint16_t site;  // Its index in the process's table. Zero means unknown.
  // The index of this Call in its CallSequence. Above zero, it continues the channel's running
  // call.
  std::uint32_t part;
};

// kBegin, kEnd and kWait.
struct Event {
  std::int64_t time;
  std::uint64_t issue;  // The position of the call's Issue, plus one.
  std::int64_t source = -1;
  std::uint64_t error = 0;  // An ErrorKind, plus one.
  std::array<std::uint64_t, 3> unused = {};
};

// A pipeline has run a step, or has computed an action such as "0F3".
struct Span {
  static constexpr std::string_view kStep = "step";

  std::int64_t begin;
  std::int64_t end;
  Text<40> label;
};

constexpr std::uint64_t stamp_of(Kind kind, std::uint64_t position, const Words& words) {
  std::uint64_t hash = position;
#pragma GCC unroll 7
  for (const std::uint64_t word : words) hash = hash * 0x9e3779b97f4a7c15 + word;
  return mix64(hash) << 8 | static_cast<std::uint8_t>(kind);
}

struct Slot {
  // Zero unless the slot holds exactly what was written for that position.
  Kind kind_at(std::uint64_t position) const {
    const auto kind = static_cast<Kind>(stamp);
    return stamp == stamp_of(kind, position, words) ? kind : Kind{};
  }

  std::uint64_t stamp;
  Words words;
};
static_assert(sizeof(Slot) == kCacheLineBytes);

}  // namespace stretto::detail::record
