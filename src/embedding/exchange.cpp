#include "embedding/exchange.h"

#include <array>
#include <cstddef>
#include <string>
#include <utility>

#include "base/errors.h"

namespace stretto::detail::embedding {
namespace {

struct PhaseWords {
  std::string_view label;
  std::string_view activity;
};

PhaseWords words_for(Phase phase) {
  constexpr std::array<PhaseWords, 7> kWords = {{{"ids", "starting"},
                                                 {"lookups", "looking up"},
                                                 {"gradients", "in the backward of"},
                                                 {"sums", "in the backward of"},
                                                 {"squares", "in the update after"},
                                                 {"norms", "taking the gradients' norm after"},
                                                 {"step", "in the optimizer's step after"}}};
  return kWords.at(static_cast<std::size_t>(phase));
}

std::string describe(const ExchangeHeader& header) {
  return cat(words_for(header.phase).activity, " its batch ", header.batch);
}

constexpr BufferList kHeaderList = {.count = sizeof(ExchangeHeader),
                                    .stride_bytes = sizeof(ExchangeHeader)};

class ExchangeCalls final : public CallSequence {
 public:
  ExchangeCalls(std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
                std::shared_ptr<const std::vector<int>> global_ranks)
      : exchange_(std::move(exchange)),
        heap_(heap),
        rank_(rank),
        global_ranks_(std::move(global_ranks)),
        size_(global_ranks_->size()),
        call_({.op = Op::kAllToAll, .dtype = DType::kUInt8}, kHeaderList, kHeaderList) {}

  const Call* first() const override { return &call_; }

  const Call* next() override {
    ++calls_;
    if (calls_ == 1) return exchange_headers();
    if (calls_ == 2) return exchange_buffers();
    exchange_->in[rank_] = exchange_->out[rank_];
    exchange_->out.clear();
    return nullptr;
  }

 private:
  const Call* exchange_headers() {
    exchange_->out.resize(size_);
    exchange_->headers.resize(size_);
    send_headers_.assign(size_, exchange_->header);
    for (std::size_t rank = 0; rank < size_; ++rank)
      send_headers_[rank].words = exchange_->out[rank].words;
    call_.in.data = reinterpret_cast<std::byte*>(send_headers_.data());
    call_.out.data = reinterpret_cast<std::byte*>(exchange_->headers.data());
    return &call_;
  }

  const Call* exchange_buffers() {
    const std::vector<ExchangeHeader>& headers = exchange_->headers;
    std::vector<std::size_t> words(size_);
    for (std::size_t rank = 0; rank < size_; ++rank) {
      if (headers[rank].phase != headers[0].phase || headers[rank].batch != headers[0].batch) {
        throw Error(
            ErrorKind::kMismatch,
            cat("rank ", global_ranks_->at(0), " is ", describe(headers[0]), ", but rank ",
                global_ranks_->at(rank), " is ", describe(headers[rank]),
                ". All ranks must call a module with sharded tables equally often, in the "
                "same grad mode, and clip, step or skip a step together. Under prefetch they "
                "must call it first with the features that prefetch was shown"));
      }
      if (rank != rank_) words[rank] = headers[rank].words;
    }
    exchange_->in = allocate_buffers(heap_, words);
    for (std::size_t rank = 0; rank < size_; ++rank) {
      const WordBuffer& out = exchange_->out[rank];
      send_segments_.push_back(rank == rank_ ? Segment{} : Segment{out.data, out.words});
      recv_segments_.push_back({exchange_->in[rank].data, words[rank]});
    }
    const DType dtype = headers[0].phase == Phase::kIds ? DType::kInt32 : DType::kFloat32;
    call_ = Call({.op = Op::kAllToAll, .dtype = dtype}, BufferList::listed(send_segments_),
                 BufferList::listed(recv_segments_));
    return &call_;
  }

  std::shared_ptr<Exchange> exchange_;
  Heap& heap_;
  std::size_t rank_;
  std::shared_ptr<const std::vector<int>> global_ranks_;
  std::size_t size_;
  int calls_ = 0;
  std::vector<ExchangeHeader> send_headers_;
  std::vector<Segment> send_segments_;
  std::vector<Segment> recv_segments_;
  Call call_;
};

}  // namespace

std::string_view label_of(Phase phase) { return words_for(phase).label; }

std::unique_ptr<CallSequence> exchange_call_sequence(
    std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
    std::shared_ptr<const std::vector<int>> global_ranks) {
  return std::make_unique<ExchangeCalls>(std::move(exchange), heap, rank, std::move(global_ranks));
}

}  // namespace stretto::detail::embedding
