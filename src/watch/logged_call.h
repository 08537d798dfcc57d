#pragma once

// The entries of the CallLog, whose mutex guards them.

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "record/format.h"
#include "watch/announcement.h"
#include "watch/protocol.h"

namespace stretto::detail::watch {

struct LoggedCall;

struct LoggedChannel {
  // A call, and the sums up to and including it.
  struct Past {
    CallView call;
    Sums sums;
    std::vector<Counts> counts;
  };

  ChannelKey key = 0;
  ChannelInfo info = {};
  ChannelProgress progress = {};
  std::deque<Past> history = {};  // The latest calls, which the judge may not have compared yet.
  // It is kept only if the calls are on a stream.
  std::deque<std::weak_ptr<LoggedCall>> running = {};
};

struct LoggedGroup {
  std::shared_ptr<LoggedChannel> collectives;
  // By the operation and the peer's group rank.
  std::map<std::pair<Op, int>, std::shared_ptr<LoggedChannel>> pairs = {};
  std::uint64_t transfers = 0;
  int own_rank = 0;
  CallView first_failed = {};  // Its order is zero while there is none.
  record::Label label = {};
  bool is_retired = false;
  bool is_named_in_record = false;
  std::optional<std::uint32_t> channel_in_record = {};
};

struct LoggedCall {
  std::shared_ptr<LoggedGroup> group;
  std::shared_ptr<LoggedChannel> channel;
  Announcement announcement;
  CallView view = {};
  const void* work = nullptr;
  pthread_t waiter = {};
  bool is_end_unknown = false;
  // These are zero until they have happened.
  Clock::time_point issued = {};
  Clock::time_point waited = {};
  Clock::time_point ended = {};
  std::uint64_t entry_in_record = 0;
};

}  // namespace stretto::detail::watch
