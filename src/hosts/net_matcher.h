#pragma once

#include <list>

#include "collectives/send_recv.h"
#include "hosts/multi_host_group.h"

namespace stretto::detail {

// Matches a group's receives with the sends that other hosts announce, first in first out.
class NetMatcher {
 public:
  struct Announcement {
    std::uint64_t count = 0;
    std::int32_t tag = 0;
    DType dtype = DType::kUInt8;
    bool whole = false;  // Its data follows. Otherwise the sender waits to be asked.
  };

  // A receive that has no match yet.
  struct PostedRecv {
    int peer = 0;
    int tag = 0;
    SendRecv* local = nullptr;  // For any source: its twin in this host's matcher.
    std::optional<Network::Message> match = {};
  };

  explicit NetMatcher(MultiHostGroup& group) : group_(group) {}

  std::uint64_t next_number() { return ++transfers_; }
  void add(PostedRecv& wish);
  void remove(PostedRecv& wish);
  bool is_matched(const PostedRecv& wish);

 private:
  static bool grant(PostedRecv& wish, const Network::Message& message);

  MultiHostGroup& group_;
  std::atomic<std::uint64_t> transfers_ = 0;
  std::mutex mutex_;
  std::list<PostedRecv*> wishes_;
  std::list<Network::Message> early_;
};

}  // namespace stretto::detail
