#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>

namespace stretto::detail {

// Counts the unfinished transfers of one collective, or of one Link. Any thread may use it.
class Transfers {
 public:
  // The messages that have yet to leave this process.
  std::size_t unsent() const { return unsent_.load(); }
  std::size_t unsent_bytes() const { return unsent_bytes_.load(); }
  // All messages up to this number have left. A later one may leave first.
  std::uint64_t sent_in_order() const { return sent_in_order_.load(); }

  // Returns the message's number, counting from 1.
  std::uint64_t begin_send(std::size_t bytes) {
    ++unsent_;
    unsent_bytes_ += bytes;
    return ++sends_;
  }
  void end_send(std::uint64_t number, std::size_t bytes, bool ok) {
    const std::scoped_lock lock(mutex_);
    if (ok && number == sent_in_order_.load() + 1) {
      while (sent_ahead_.erase(number + 1) > 0) ++number;
      sent_in_order_.store(number);
    } else if (ok) {
      sent_ahead_.insert(number);
    }
    unsent_bytes_ -= bytes;
    --unsent_;
  }

  // Between these two, the engine may touch the program's memory for a transfer with this peer.
  void lend(int address) {
    const std::scoped_lock lock(mutex_);
    ++loans_[address];
  }
  void take_back(int address) {
    const std::scoped_lock lock(mutex_);
    --loans_[address];
  }

  // The addresses of the peers with which such a transfer is in flight.
  std::set<int> borrowers() const {
    const std::scoped_lock lock(mutex_);
    std::set<int> addresses;
    for (const auto& [address, loans] : loans_) {
      if (loans > 0) addresses.insert(address);
    }
    return addresses;
  }

 private:
  std::atomic<std::size_t> unsent_ = 0;
  std::atomic<std::size_t> unsent_bytes_ = 0;
  std::atomic<std::uint64_t> sends_ = 0;
  std::atomic<std::uint64_t> sent_in_order_ = 0;

  mutable std::mutex mutex_;
  std::set<std::uint64_t> sent_ahead_;
  std::map<int, int> loans_;
};

}  // namespace stretto::detail
