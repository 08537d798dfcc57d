// A large all-reduce among many hosts, in which a host talks to only a few others. Each host first
// reduces into the output of its first rank. Those ranks then go through a list of steps, and each
// host broadcasts the result. The steps are recursive halving and doubling, or for a long message
// on a number of hosts that is no power of two, a ring. Either way a host sends about twice the
// message, and each element's last sum is made on one rank, so all ranks get the same bits.

#include <algorithm>
#include <bit>
#include <vector>

#include "coll/hier/hierarchical_collective.h"
#include "coll/hier/staged_reduction.h"

namespace stretto::detail {
namespace {

// Elements of the output.
struct ElementRange {
  std::size_t first = 0;
  std::size_t count = 0;
};

struct Step {
  enum class Use : std::uint8_t { kCombine, kCombineLast, kStore };

  int number;  // The same for the two ends of a transfer.
  int to;      // A host.
  ElementRange sent;
  int from;
  ElementRange received;
  Use use;  // What becomes of the received elements.
};

std::vector<Step> ring_steps(int host, int hosts, std::size_t count) {
  const auto share = [&](int index) {
    const std::size_t owner = (index + 2 * hosts) % hosts;
    const std::size_t first = count * owner / hosts;
    return ElementRange{first, count * (owner + 1) / hosts - first};
  };
  std::vector<Step> steps;
  for (int step = 0; step < 2 * (hosts - 1); ++step) {
    Step::Use use = step < hosts - 2 ? Step::Use::kCombine : Step::Use::kStore;
    if (step == hosts - 2) use = Step::Use::kCombineLast;
    steps.push_back({step, (host + 1) % hosts, share(host - step), (host + hosts - 1) % hosts,
                     share(host - step - 1), use});
  }
  return steps;
}

// Recursive halving and doubling runs among the largest power of two of the hosts. Each further
// host first sends its whole message to a partner among those, and gets the result from it at the
// end.
std::vector<Step> halving_steps(int host, int hosts, std::size_t count) {
  using enum Step::Use;
  const int power = static_cast<int>(std::bit_floor(static_cast<unsigned>(hosts)));
  const int extra = host ^ power;
  const ElementRange whole = {0, count};
  if (host >= power)
    return {{0, extra, whole, extra, {}, kStore}, {0, extra, {}, extra, whole, kStore}};

  std::vector<Step> halving;
  ElementRange kept = whole;
  for (int bit = 1; bit < power; bit *= 2) {
    ElementRange given = {kept.first + kept.count / 2, kept.count - kept.count / 2};
    kept.count /= 2;
    if ((host & bit) != 0) std::swap(kept, given);
    halving.push_back(
        {1, host ^ bit, given, host ^ bit, kept, 2 * bit == power ? kCombineLast : kCombine});
  }
  std::vector<Step> steps;
  if (extra < hosts) steps.push_back({0, extra, {}, extra, whole, kCombine});
  steps.insert(steps.end(), halving.begin(), halving.end());
  for (auto step = halving.rbegin(); step != halving.rend(); ++step) {
    steps.push_back({2, step->to, step->received, step->from, step->sent, kStore});
  }
  if (extra < hosts) steps.push_back({0, extra, whole, extra, {}, kStore});
  return steps;
}

class StepwiseAllReduce {
 public:
  explicit StepwiseAllReduce(HierarchicalCollective& self)
      : self_(self),
        group_(self.group()),
        call_(self.call()),
        reduction_(call_, group_.size()),
        chunk_elements_(divide_up(std::min(self.tuning().max_chunk, self.tuning().in_flight / 64),
                                  self.bytes(1))) {}

  Coroutine run() {
    co_await self_.finish_handshake();
    if (call_.residual == call_.out.data) {  // The partial results would overwrite it.
      residual_ = NetBuffer(call_.residual, self_.bytes(call_.out.count));
      call_.residual = residual_.data();
    }
    const bool leads = group_.rank() == group_.local_ranks()[0];
    const bool is_alone = group_.local_ranks().size() == 1;
    if (!is_alone) {
      const Reduction first = reduction_.first();
      Call reduce({Op::kReduce, call_.signature.dtype, first.op}, call_.in,
                  leads ? call_.out : BufferList());
      reduce.factor = first.factor;
      co_await self_.on_host(reduce);
    } else if (call_.in.data != call_.out.data || reduction_.scales_inputs()) {
      reduction_.begin(call_.out.data, call_.in.data, call_.out.count);
    }
    self_.set_credit_window(kChunksAhead + 1);
    const std::vector<Step> steps = leads ? choose_steps() : std::vector<Step>();
    for (const Step& step : steps) co_await run_step(step);
    const Call broadcast({Op::kBroadcast, call_.signature.dtype}, call_.out, call_.out);
    if (!is_alone) co_await self_.on_host(broadcast);
    if (call_.residual == nullptr) co_return;
    co_await self_.until_unsent(0);
    reduction_.deliver(call_.out.data, 0, call_.out.count);
  }

 private:
  static constexpr std::size_t kChunksAhead = 4;

  // If the number of hosts is no power of two, halving makes some hosts move the whole message
  // twice more. A ring avoids that, but its number of steps grows with the hosts, so it suits only
  // long messages.
  std::vector<Step> choose_steps() const {
    const int hosts = group_.topology().hosts();
    const bool halves = std::has_single_bit(static_cast<unsigned>(hosts)) ||
                        self_.bytes(call_.out.count) / hosts < self_.tuning().min_chunk;
    if (halves) return halving_steps(group_.host(), hosts, call_.out.count);
    return ring_steps(group_.host(), hosts, call_.out.count);
  }

  std::span<std::byte> chunk_of(ElementRange range, std::size_t index) const {
    const std::size_t first = std::min(index * chunk_elements_, range.count);
    return {call_.out.data + self_.bytes(range.first + first),
            self_.bytes(std::min(chunk_elements_, range.count - first))};
  }

  // A stored result may replace elements that this rank has sent from. It has been computed from
  // those, so the engine has finished reading them by then.
  Coroutine run_step(const Step& step) {
    const int to = group_.topology().delegate(step.to, 0);
    const int from = group_.topology().delegate(step.from, 0);
    const auto key = [&](std::size_t index) {
      return self_.key(HierarchicalCollective::Phase::kDirect, index << 16 | step.number);
    };
    const std::size_t chunks =
        divide_up(std::max(step.sent.count, step.received.count), chunk_elements_);
    if (step.use == Step::Use::kStore) {
      for (std::size_t i = 0; i < chunks; ++i) {
        self_.post(from, key(i), chunk_of(step.received, i));
      }
    }
    for (std::size_t i = 0; i < chunks + kChunksAhead; ++i) {
      if (const auto chunk = chunk_of(step.sent, i); !chunk.empty()) {
        co_await self_.send_chunk(to, key(i), NetBuffer::borrowing(chunk.data(), chunk.size()));
      }
      if (i < kChunksAhead) continue;
      const std::span<std::byte> chunk = chunk_of(step.received, i - kChunksAhead);
      if (chunk.empty()) continue;
      if (step.use == Step::Use::kStore) {
        co_await self_.receive_chunk_into(from, key(i - kChunksAhead), chunk);
        continue;
      }
      NetBuffer theirs;
      co_await self_.receive_chunk(from, key(i - kChunksAhead), theirs);
      reduction_.combine(chunk.data(), {{chunk.data(), theirs.data()}},
                         chunk.size() / self_.bytes(1), step.use == Step::Use::kCombineLast);
    }
  }

  HierarchicalCollective& self_;
  const GroupState& group_;
  Call call_;
  NetBuffer residual_;
  StagedReduction reduction_;
  std::size_t chunk_elements_;
};

}  // namespace

Coroutine stepwise_all_reduce(HierarchicalCollective& collective) {
  StepwiseAllReduce algorithm(collective);
  co_await algorithm.run();
}

}  // namespace stretto::detail
