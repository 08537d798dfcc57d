#pragma once

#include <compare>
#include <cstdint>

#include "transport/net/net_buffer.h"

namespace stretto::detail {

// Says which message is meant, as a communicator and a tag do in MPI.
struct MatchKey {
  // The kind of message, which is unrelated to the shared-memory Channel. For a collective,
  // `channel` holds the hash of the stream's name, with the top bit set.
  enum Channel : std::uint8_t {
    // The network's own.
    kHello,  // The first message in each direction of a connection.
    kPing,
    kPong,
    kExitNews,       // A rank has exited or died. Any rank may pass this on.
    kFailureNews,    // A group has failed. Any rank may pass this on.
    kExceptionNews,  // The exception that has ended a rank's program. Any rank may pass this on.
    kQuestion,
    kAnswer,

    // A group's.
    kFailure,  // The sender has accepted this failure.
    kClose,    // The sender has left the group. It brings its final Vote, unless it never voted.
    kWatch,    // The sender awaits the receiver, and wants to know if that has left the group.
    kStatusRequest,
    kStatusReply,
    kVoteRequest,
    kVoteReply,  // The sender's Vote, and the final ones that it knows, by rank.
    kSite,  // The text of the site whose index is `sequence`, before the first packet that has it.
    kPacket,      // A packet of the Matcher's. Its header is in `sequence` and `step`.
    kDataPacket,  // A fragment of the rendezvous message whose number on the link is `sequence`.
  };

  auto operator<=>(const MatchKey&) const = default;

  std::uint64_t group = 0;  // Zero is the network's own.
  std::uint64_t channel = 0;
  std::uint64_t sequence = 0;
  std::uint64_t step = 0;
};

// What travels in front of each payload.
struct NetHeader {
  MatchKey key;
  std::uint64_t offset = 0;  // Where the payload belongs in the buffer that is posted for the key.
  std::uint64_t bytes = 0;
  std::uint64_t number = 0;  // Counts the messages from this sender to this receiver, from 0.
  std::int64_t from = 0;
};

struct NetMessage {
  int from = 0;
  MatchKey key;
  NetBuffer buffer;  // If the payload went into a posted buffer, this only refers to it there.
};

}  // namespace stretto::detail
