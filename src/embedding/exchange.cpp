#include "embedding/exchange.h"

#include <array>

#include "base/errors.h"

namespace stretto::detail::embedding {
namespace {

std::string doing(const Note& note) {
  constexpr std::array kPhases = {"starting", "looking up", "in the backward of",
                                  "in the backward of"};
  return cat(kPhases.at(static_cast<std::size_t>(note.phase)), " its batch ", note.batch);
}

constexpr BufferList kNotes = {.count = sizeof(Note), .stride_bytes = sizeof(Note)};

class ExchangeJob final : public CallSequence {
 public:
  ExchangeJob(std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
              std::shared_ptr<const std::vector<int>> global_ranks)
      : exchange_(std::move(exchange)),
        heap_(heap),
        rank_(rank),
        global_ranks_(std::move(global_ranks)),
        size_(global_ranks_->size()),
        call_({.op = Op::kAllToAll, .dtype = DType::kUInt8}, kNotes, kNotes) {}

  const Call* first() const override { return &call_; }

  const Call* next() override {
    if (++calls_ == 1) return trade_notes();
    if (calls_ == 2) return trade_blocks();
    exchange_->in[rank_] = exchange_->out[rank_];
    exchange_->out.clear();
    return nullptr;
  }

 private:
  const Call* trade_notes() {
    exchange_->out.resize(size_);
    exchange_->notes.resize(size_);
    own_notes_.assign(size_, exchange_->note);
    for (std::size_t rank = 0; rank < size_; ++rank)
      own_notes_[rank].words = exchange_->out[rank].words;
    call_.in.data = reinterpret_cast<std::byte*>(own_notes_.data());
    call_.out.data = reinterpret_cast<std::byte*>(exchange_->notes.data());
    return &call_;
  }

  const Call* trade_blocks() {
    const std::vector<Note>& notes = exchange_->notes;
    std::vector<std::size_t> words(size_);
    for (std::size_t rank = 0; rank < size_; ++rank) {
      if (notes[rank].phase != notes[0].phase || notes[rank].batch != notes[0].batch) {
        throw Error(ErrorKind::kMismatch,
                    cat("rank ", global_ranks_->at(0), " is ", doing(notes[0]), ", but rank ",
                        global_ranks_->at(rank), " is ", doing(notes[rank]),
                        ". All ranks must call a ShardedBags equally often, in the same grad mode, "
                        "read its outputs in the same order, and under prefetch call it first with "
                        "the features that prefetch was shown"));
      }
      if (rank != rank_) words[rank] = notes[rank].words;
    }
    exchange_->in = allocate_blocks(heap_, words);
    for (std::size_t rank = 0; rank < size_; ++rank) {
      const Block& out = exchange_->out[rank];
      given_.push_back(rank == rank_ ? Segment{} : Segment{out.data, out.words});
      taken_.push_back({exchange_->in[rank].data, words[rank]});
    }
    const DType dtype = notes[0].phase == Phase::kIds ? DType::kInt32 : DType::kFloat32;
    call_ = Call({.op = Op::kAllToAll, .dtype = dtype}, BufferList::listed(given_),
                 BufferList::listed(taken_));
    return &call_;
  }

  std::shared_ptr<Exchange> exchange_;
  Heap& heap_;
  std::size_t rank_;
  std::shared_ptr<const std::vector<int>> global_ranks_;
  std::size_t size_;
  int calls_ = 0;
  std::vector<Note> own_notes_;
  std::vector<Segment> given_;
  std::vector<Segment> taken_;
  Call call_;
};

}  // namespace

std::unique_ptr<CallSequence> exchange_call_sequence(
    std::shared_ptr<Exchange> exchange, Heap& heap, int rank,
    std::shared_ptr<const std::vector<int>> global_ranks) {
  return std::make_unique<ExchangeJob>(std::move(exchange), heap, rank, std::move(global_ranks));
}

}  // namespace stretto::detail::embedding
