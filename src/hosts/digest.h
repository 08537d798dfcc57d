#pragma once

#include <span>

#include "collectives/agreement.h"
#include "hosts/parcel.h"

namespace stretto::detail {

// What some ranks together know of a call: whether they agree on it and, while it is small, their
// inputs or a partial result. Digests merge, in the order of their ranks' hosts, into that of all.
class Digester {
 public:
  Digester(const Call& call, int rank, int size, std::size_t room, bool loose_dtypes)
      : call_(call), rank_(rank), size_(size), room_(room), loose_dtypes_(loose_dtypes) {}

  // No digest is longer.
  std::size_t most_bytes() const { return sizeof(Head) + room_; }

  // False if this rank's input is too large for the digests to finish the call.
  bool may_finish() const { return own_head().content != Content::kNothing; }
  Parcel own() const;
  Parcel merge(std::span<const std::byte* const> digests) const;

  enum class Outcome : std::uint8_t { kDisagreed, kAgreed, kFinished };
  // Of the digest of all ranks. It writes the call's output if it can.
  Outcome conclude(const std::byte* digest) const;

 private:
  enum class Content : std::uint8_t { kNothing, kInputs, kPartialResult };

  struct alignas(16) Head {
    Claim claim;
    std::uint64_t balance = 0;
    std::uint64_t device_stream = 0;  // The hash of its name.
    std::uint32_t bytes = 0;
    Content content = Content::kNothing;
    bool differ = false;
  };

  // One rank's input. If it deals, where each piece starts and the last one ends follows as uint32.
  struct alignas(16) Input {
    std::int32_t rank = 0;
    std::uint32_t bytes = 0;  // With this, and padding.
    double factor = 1;
  };

  static const Head& head_of(const std::byte* digest) {
    return *reinterpret_cast<const Head*>(digest);
  }
  Head own_head() const;
  int pieces() const { return deals(call_.signature.op) ? size_ : 1; }
  std::size_t table_bytes() const {
    return round_up((pieces() + 1) * sizeof(std::uint32_t), alignof(Input));
  }
  void write_input(std::byte* to, std::size_t bytes) const;
  void finish_from_inputs(std::span<const std::byte> inputs) const;

  const Call& call_;
  int rank_;
  int size_;
  std::size_t room_;
  bool loose_dtypes_;
};

}  // namespace stretto::detail
