#include "support/random_program.h"

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/text.h"
#include "call/call.h"

namespace stretto::test {
namespace {

using detail::Op;

template <class Visit>
auto with_type(DType dtype, void* data, Visit visit) {
  if (dtype == DType::kUInt8) return visit(static_cast<std::uint8_t*>(data));
  if (dtype == DType::kInt16) return visit(static_cast<std::int16_t*>(data));
  if (dtype == DType::kFloat32) return visit(static_cast<float*>(data));
  return visit(static_cast<double*>(data));
}

struct Array {
  Buffer all() const { return part(0, count); }
  Buffer part(std::size_t start, std::size_t length) const {
    return {static_cast<std::byte*>(memory.get()) + start * detail::size_of(dtype), length, dtype};
  }

  std::shared_ptr<void> memory;
  std::size_t count = 0;
  DType dtype = DType::kUInt8;
};

using Formula = std::function<double(std::size_t)>;

void fill(Buffer buffer, const Formula& formula) {
  with_type(buffer.dtype, buffer.data, [&]<class T>(T* data) {
    for (std::size_t i = 0; i < buffer.count; ++i) data[i] = static_cast<T>(formula(i));
  });
}

// One call, as all ranks see it. Its methods are the sequential model.
struct Step {
  // From 1 to 3, so that sums and products of a few are exact in every dtype.
  double input(int rank, std::size_t i) const {
    return static_cast<double>(1 + detail::mix64(salt + (i << 8) + rank) % 3);
  }

  double reduced(std::size_t i) const {
    double total = input(0, i) * (reduction == ReduceOp::kPremulSum ? 0.5 : 1);
    for (int rank = 1; rank < size; ++rank) {
      const double value = input(rank, i);
      if (reduction == ReduceOp::kProduct) {
        total *= value;
      } else if (reduction == ReduceOp::kMax) {
        total = std::max(total, value);
      } else if (reduction == ReduceOp::kBitXor) {
        total = static_cast<int>(total) ^ static_cast<int>(value);
      } else {
        total += value * (reduction == ReduceOp::kPremulSum ? rank + 0.5 : 1);
      }
    }
    return reduction == ReduceOp::kAvg ? total / size : total;
  }

  // Of an uneven all-to-all.
  std::size_t split(int sender, int receiver) const {
    const std::uint64_t draw = detail::mix64(salt + (sender << 16) + receiver);
    return draw % 4 == 0 ? 0 : (draw >> 8) % (count + 1);
  }

  Op op = Op::kBarrier;
  DType dtype = DType::kUInt8;
  ReduceOp reduction = ReduceOp::kSum;
  std::size_t count = 0;
  int size = 0;
  int root = 0;
  bool variant = false;  // An uneven all-to-all, a residual, or a receive from any source.
  std::uint64_t salt = 0;
};

struct Pending {
  void check() const {
    work.wait();
    with_type(out.dtype, out.data, [&]<class T>(T* data) {
      for (std::size_t i = 0; i < out.count; ++i) {
        if (data[i] == static_cast<T>(expected(i))) continue;
        throw std::logic_error(detail::cat("wrong value in ", detail::name_of(op), ", element ", i,
                                           " of ", out.count, ": ", +data[i], " for ",
                                           expected(i)));
      }
    });
  }

  Op op;
  Work work = {};
  Buffer out = {};
  Formula expected = {};
  std::shared_ptr<std::deque<Array>> arrays = std::make_shared<std::deque<Array>>();
};

class Player {
 public:
  Player(Rank& rank, const RandomProgram& program)
      : rank_(rank),
        hooks_(program),
        common_(program.seed),
        own_(program.seed * 64 + rank.rank + 1) {}

  void play() {
    std::vector<int> members(rank_.world.size);
    std::iota(members.begin(), members.end(), 0);
    std::shuffle(members.begin(), members.end(), common_);
    members.resize(1 + common_() % members.size());
    std::optional<Group> subgroup;
    if (hooks_.subgroups && std::ranges::count(members, rank_.rank) > 0) {
      subgroup = rank_.group.subgroup(members, "some");
    }
    const std::array<Stream, 2> streams = {Stream("a"), Stream("b")};
    for (std::uint64_t call = 0; call < hooks_.calls; ++call) {
      const bool in_subgroup = common_() % 4 == 0 && hooks_.subgroups;
      const Step step = draw(in_subgroup ? static_cast<int>(members.size()) : rank_.world.size);
      std::optional<Stream::Scope> scope;
      if (const auto stream = common_() % 6; stream < streams.size())
        scope.emplace(streams[stream]);
      if (!in_subgroup) {
        issue(rank_.group, step);
      } else if (subgroup) {
        issue(*subgroup, step);
      }
      settle(own_() % 3 == 0 ? own_() % 8 : 8);
    }
    settle(0);
  }

 private:
  Step draw(int size) {
    constexpr std::array kTypes = {DType::kUInt8, DType::kInt16, DType::kFloat32, DType::kFloat64};
    using enum ReduceOp;
    constexpr std::array kReductions = {kSum, kSum, kProduct, kMax, kBitXor, kAvg, kPremulSum};
    Step step = {.op = static_cast<Op>(common_() % (static_cast<int>(Op::kSend) + 1)),
                 .dtype = kTypes[common_() % kTypes.size()],
                 .reduction = kReductions[common_() % kReductions.size()],
                 .size = size,
                 .root = static_cast<int>(common_() % size),
                 .variant = common_() % 3 == 0,
                 .salt = common_()};
    if (!detail::can_reduce(step.dtype, step.reduction) ||
        (step.reduction == kProduct && size > 5)) {
      step.reduction = kSum;
    }
    // Within an element of every limit, and of their multiples.
    constexpr std::array<std::size_t, 10> kEdges = {0, 8, 16, 32, 64, 100, 200, 256, 400, 512};
    std::size_t bytes =
        kEdges[common_() % kEdges.size()] * (common_() % 4 == 0 ? 1 + common_() % 5 : 1);
    if (!rank_.world.tiny && common_() % 64 == 0) bytes = detail::kKiB << common_() % 10;
    step.count = std::max<std::size_t>(bytes / detail::size_of(step.dtype) + common_() % 3, 1) - 1;
    return step;
  }

  Array& make(Pending& call, const Step& step, std::size_t count, const Formula& formula) {
    const std::size_t bytes = std::max<std::size_t>(count * detail::size_of(step.dtype), 1);
    auto memory =
        own_() % 3 == 0 ? rank_.shared_memory(bytes) : std::shared_ptr<void>(malloc(bytes), free);
    Array& array = call.arrays->emplace_back(Array{std::move(memory), count, step.dtype});
    fill(array.all(), formula);
    return array;
  }

  void issue(Group& group, const Step& step) {
    if (own_() % 16 == 0) std::this_thread::yield();
    if (own_() % hooks_.long_delay_odds == 0) std::this_thread::sleep_for(3ms);
    if (step.op == Op::kSend) return shift(group, step);
    Pending& call = pending_.emplace_back(Pending{step.op});
    const Launch launch = own_() % 2 == 0 ? async(call.arrays) : Launch();
    if (step.op == Op::kAllToAll && step.variant)
      return uneven_all_to_all(group, step, call, launch);

    const int me = group.rank();
    const std::size_t n = step.count;
    const std::size_t in_count = n * (input_is_per_peer(step.op) ? step.size : 1);
    const std::size_t out_count = n * (output_is_per_peer(step.op) ? step.size : 1);
    const Formula own_input = [=](std::size_t i) { return step.input(me, i); };
    const auto overlap = own_() % 4;  // 0: the usual in-place form; 1: shifted by an element.
    const Array& array =
        make(call, step, std::max(in_count, out_count) + 1, [](auto) { return 99; });
    const Buffer in = array.part(overlap == 0 && in_count < out_count ? me * n : 0, in_count);
    Buffer out = array.part(overlap == 0 && out_count < in_count ? me * n : overlap % 2, out_count);
    if (overlap > 1) out = make(call, step, out_count, [](auto) { return 99; }).all();
    fill(in, own_input);

    const Reduction reduction = {step.reduction, me + 0.5};
    call.out = to_root(step.op) && me != step.root ? Buffer() : out;
    call.expected = [=](std::size_t i) {
      const std::size_t at = (input_is_per_peer(step.op) ? me * n : 0) + i % n;
      if (reduces(step.op)) return step.reduced(at);
      return step.input(from_root(step.op) ? step.root : static_cast<int>(i / n), at);
    };
    if (step.op == Op::kAllReduce && step.variant && step.reduction == ReduceOp::kSum &&
        me % 2 == 0) {
      call.expected = [=](std::size_t i) { return step.reduced(i) + step.input(me, i + 1); };
      const Array& residual =
          make(call, step, n, [=](std::size_t i) { return step.input(me, i + 1); });
      call.work = group.all_reduce_add(in, residual.all(), out, launch);
    } else if (step.op == Op::kBroadcast || step.op == Op::kBarrier) {
      call.out = step.op == Op::kBroadcast ? in : Buffer();
      call.work = step.op == Op::kBroadcast ? group.broadcast(in, step.root, launch)
                                            : group.barrier(launch);
    } else {
      call.work = launch_with(group, step, in, out, reduction, launch);
    }
  }

  static Work launch_with(Group& group, const Step& step, Buffer in, Buffer out,
                          Reduction reduction, const Launch& launch) {
    if (step.op == Op::kAllReduce) return group.all_reduce(in, out, reduction, launch);
    if (step.op == Op::kReduce) return group.reduce(in, out, step.root, reduction, launch);
    if (step.op == Op::kReduceScatter) return group.reduce_scatter(in, out, reduction, launch);
    if (step.op == Op::kScatter) return group.scatter(in, out, step.root, launch);
    if (step.op == Op::kGather) return group.gather(in, out, step.root, launch);
    if (step.op == Op::kAllGather) return group.all_gather(in, out, launch);
    return group.all_to_all(in, out, launch);
  }

  void uneven_all_to_all(Group& group, const Step& step, Pending& call, const Launch& launch) {
    const int me = group.rank();
    std::vector<std::size_t> in_counts;
    std::vector<std::size_t> out_counts;
    std::vector<double> expected;
    for (int peer = 0; peer < step.size; ++peer) {
      in_counts.push_back(step.split(me, peer));
      out_counts.push_back(step.split(peer, me));
      std::size_t start = 0;
      for (int receiver = 0; receiver < me; ++receiver) start += step.split(peer, receiver);
      for (std::size_t i = 0; i < out_counts.back(); ++i)
        expected.push_back(step.input(peer, start + i));
    }
    const Array& in = make(call, step, std::reduce(in_counts.begin(), in_counts.end()),
                           [=](std::size_t i) { return step.input(me, i); });
    call.out = make(call, step, expected.size(), [](auto) { return 99; }).all();
    call.expected = [expected](std::size_t i) { return expected[i]; };
    call.work = group.all_to_all(in.all(), in_counts, call.out, out_counts, launch);
  }

  // Each rank sends to the one `root` places on. One of its two calls may block.
  void shift(Group& group, const Step& step) {
    const int me = group.rank();
    const int source = (me + step.size - step.root) % step.size;
    // A receive from any source needs a tag that no other message has.
    const int tag = step.variant ? 2 + static_cast<int>(step.salt >> 34) : 0;
    // Transfers on different streams start in any order, so each stream has tags of its own.
    const auto stream = Stream::current();
    const int stream_tag =
        !step.variant && stream ? 1 + (stream->name() == "a" ? 0 : 1 << 30) : tag;
    const bool send_first = own_() % 2 == 0;
    for (const bool first : {true, false}) {
      Pending& call = pending_.emplace_back(Pending{first == send_first ? Op::kSend : Op::kRecv});
      const Launch launch = first || own_() % 2 == 0 ? async(call.arrays) : Launch();
      const Buffer data =
          make(call, step, step.count, [=](std::size_t i) { return step.input(me, i); }).all();
      if (call.op == Op::kSend) {
        call.work = group.send(data, (me + step.root) % step.size, stream_tag, launch);
      } else {
        call.out = data;
        call.expected = [=](std::size_t i) { return step.input(source, i); };
        call.work = group.recv(data, step.variant ? kAnySource : source, stream_tag, launch);
      }
    }
  }

  void settle(std::size_t keep) {
    while (pending_.size() > keep) {
      const auto call = pending_.begin() + static_cast<std::ptrdiff_t>(own_() % pending_.size());
      call->check();
      pending_.erase(call);
    }
  }

  Rank& rank_;
  RandomProgram hooks_;
  std::mt19937_64 common_;
  std::mt19937_64 own_;
  std::deque<Pending> pending_;
};

}  // namespace

void run_random_program(Rank& rank, const RandomProgram& program) { Player(rank, program).play(); }

}  // namespace stretto::test
