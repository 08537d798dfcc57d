#pragma once

#include <list>

#include "collectives/transfer.h"
#include "hosts/spread.h"

namespace stretto::detail {

// Matches a group's receives with the sends that other hosts announce, first in first out.
class Post {
 public:
  struct Announcement {
    std::uint64_t count = 0;
    std::int32_t tag = 0;
    DType dtype = DType::kUInt8;
    bool whole = false;  // Its data follows. Otherwise the sender waits to be asked.
  };

  // A receive that has no match yet.
  struct Wish {
    int peer = 0;
    int tag = 0;
    Transfer* local = nullptr;  // For any source: its twin in this host's mailbox.
    std::optional<Network::Message> match = {};
  };

  explicit Post(Spread& group) : group_(group) {}

  std::uint64_t next_number() { return ++transfers_; }
  void add(Wish& wish);
  void remove(Wish& wish);
  bool is_matched(const Wish& wish);

 private:
  static bool grant(Wish& wish, const Network::Message& message);

  Spread& group_;
  std::atomic<std::uint64_t> transfers_ = 0;
  std::mutex mutex_;
  std::list<Wish*> wishes_;
  std::list<Network::Message> early_;
};

}  // namespace stretto::detail
