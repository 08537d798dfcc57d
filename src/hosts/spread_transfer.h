#pragma once

#include <list>

#include "collectives/transfer.h"
#include "hosts/spread_operation.h"

namespace stretto::detail {

class SpreadTransfer;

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

// A send or a receive in a group that spans hosts. Within a host it is that host's Transfer.
class SpreadTransfer final : public SpreadOperation {
 public:
  SpreadTransfer(Spread& group, Post& post, Job& job)
      : SpreadOperation(group), post_(post), job_(job) {}
  ~SpreadTransfer() override { post_.remove(wish_); }
  SpreadTransfer(const SpreadTransfer&) = delete;
  SpreadTransfer& operator=(const SpreadTransfer&) = delete;

  void wake_on_change(Sleepers who) override;
  Stall stall() override;
  Error give_up(const Error& cause) override;
  int source() const override { return source_; }

 private:
  Routine run() override;
  std::string where() const override;
  std::vector<int> missing() const override;
  Routine send_far();
  Routine receive_far();
  Progress poll_receive();

  Post& post_;
  Job& job_;
  std::uint64_t number_ = 0;
  int source_ = -1;
  Call local_call_;
  std::optional<Transfer> local_;
  Post::Wish wish_;
};

}  // namespace stretto::detail
