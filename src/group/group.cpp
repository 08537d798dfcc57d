// Checks the buffers of the public calls, and turns them into Calls.
#include "stretto/group.h"

#include "base/errors.h"
#include "group/assembly.h"

namespace stretto {
namespace {

using detail::Call;
using detail::name_of;
using detail::Op;
using detail::reject;
using detail::Side;

void check_buffer(Op op, const char* name, ConstBuffer buffer, DType dtype, std::size_t count) {
  if (static_cast<std::size_t>(buffer.dtype) >= detail::kDTypes.size()) {
    reject(name_of(op), ": ", name, " has the unknown dtype ", static_cast<int>(buffer.dtype));
  }
  if (buffer.dtype != dtype || buffer.count != count) {
    reject(name_of(op), ": ", name, " is ", name_of(buffer.dtype), "[", buffer.count,
           "], but must be ", name_of(dtype), "[", count, "]");
  }
  if (buffer.data == nullptr && count != 0) {
    reject(name_of(op), ": ", name, " is null, but has ", count, " elements");
  }
}

Side single(Op op, const char* name, ConstBuffer buffer, ConstBuffer like) {
  check_buffer(op, name, buffer, like.dtype, like.count);
  return Side::single(buffer.data, buffer.count);
}

Side single(Op op, const char* name, ConstBuffer buffer) {
  return single(op, name, buffer, buffer);
}

// A buffer with a part like `part` for each rank.
Side parts(Op op, const char* name, ConstBuffer buffer, ConstBuffer part, int size) {
  check_buffer(op, name, buffer, part.dtype, part.count * size);
  return Side::even(buffer.data, part.count, part.count * detail::size_of(part.dtype));
}

Side uneven_parts(const char* name, ConstBuffer buffer, DType dtype,
                  std::span<const std::size_t> counts, int size) {
  const Side whole = single(Op::kAllToAll, name, buffer, {nullptr, buffer.count, dtype});
  if (std::ssize(counts) != size) {
    reject("all_to_all: ", name, "_counts has ", counts.size(), " entries, but the group has ",
           size, " ranks");
  }
  __uint128_t total = 0;
  for (const std::size_t count : counts) total += count;
  if (total != buffer.count) {
    reject("all_to_all: ", name, "_counts add up to ", static_cast<std::size_t>(total), ", but ",
           name, " has ", buffer.count, " elements");
  }
  std::vector<detail::Piece> pieces;
  pieces.reserve(size);
  std::byte* next = whole.data;
  for (const std::size_t count : counts) {
    pieces.push_back({next, count});
    next += count * detail::size_of(dtype);
  }
  return Side::listed(std::move(pieces));
}

}  // namespace

Group::Group(Store& store, int rank, int size, const GroupOptions& options)
    : Group(detail::join({.rank = rank, .size = size, .options = options, .store = &store})) {}

Group::Group(std::shared_ptr<detail::Communicator> communicator)
    : communicator_(std::move(communicator)) {}

Group::~Group() = default;
Group::Group(Group&&) noexcept = default;
Group& Group::operator=(Group&&) noexcept = default;

detail::Communicator& Group::communicator() const {
  if (!communicator_) reject("this Group has been moved from");
  return *communicator_;
}

int Group::rank() const { return communicator().rank(); }
int Group::size() const { return communicator().size(); }
void Group::abort() { communicator().abort(); }

Group Group::subgroup(const std::vector<int>& ranks, const std::string& name) {
  detail::Setup setup = communicator().subgroup(ranks);
  setup.options.name = name;
  return Group(detail::join(std::move(setup)));
}

Work Group::issue(const Call& call, const Launch& launch) {
  Work work;
  if (launch.async) {
    validate(call, size());
    work.task_ =
        communicator().submit(is_transfer(call.signature.op) ? detail::TaskKind::kTransfer
                                                             : detail::TaskKind::kCollective,
                              std::make_unique<detail::SingleJob>(call, launch.owner));
  } else {
    work.source_ = communicator().run(call);
  }
  return work;
}

Work Group::all_reduce(ConstBuffer in, Buffer out, Reduction reduction, const Launch& launch) {
  constexpr Op kOp = Op::kAllReduce;
  return issue({.signature = {kOp, in.dtype, reduction.op},
                .in = single(kOp, "in", in),
                .out = single(kOp, "out", out, in),
                .factor = reduction.factor},
               launch);
}

Work Group::all_reduce_add(ConstBuffer in, ConstBuffer residual, Buffer out, const Launch& launch) {
  constexpr Op kOp = Op::kAllReduce;
  return issue({.signature = {kOp, in.dtype},
                .in = single(kOp, "in", in),
                .out = single(kOp, "out", out, in),
                .residual = single(kOp, "residual", residual, in).data},
               launch);
}

Work Group::reduce(ConstBuffer in, Buffer out, int root, Reduction reduction,
                   const Launch& launch) {
  constexpr Op kOp = Op::kReduce;
  return issue({.signature = {kOp, in.dtype, reduction.op, 0, root},
                .in = single(kOp, "in", in),
                .out = root == rank() ? single(kOp, "out", out, in) : Side(),
                .factor = reduction.factor},
               launch);
}

Work Group::broadcast(Buffer data, int root, const Launch& launch) {
  const Side side = single(Op::kBroadcast, "data", data);
  return issue({.signature = {.op = Op::kBroadcast, .dtype = data.dtype, .root = root},
                .in = side,
                .out = side},
               launch);
}

Work Group::scatter(ConstBuffer in, Buffer out, int root, const Launch& launch) {
  constexpr Op kOp = Op::kScatter;
  const Side own = single(kOp, "out", out);
  return issue({.signature = {.op = kOp, .dtype = out.dtype, .root = root},
                .in = root == rank() ? parts(kOp, "in", in, out, size()) : Side(),
                .out = own},
               launch);
}

Work Group::gather(ConstBuffer in, Buffer out, int root, const Launch& launch) {
  constexpr Op kOp = Op::kGather;
  return issue({.signature = {.op = kOp, .dtype = in.dtype, .root = root},
                .in = single(kOp, "in", in),
                .out = root == rank() ? parts(kOp, "out", out, in, size()) : Side()},
               launch);
}

Work Group::all_gather(ConstBuffer in, Buffer out, const Launch& launch) {
  constexpr Op kOp = Op::kAllGather;
  return issue({.signature = {kOp, in.dtype},
                .in = single(kOp, "in", in),
                .out = parts(kOp, "out", out, in, size())},
               launch);
}

Work Group::reduce_scatter(ConstBuffer in, Buffer out, Reduction reduction, const Launch& launch) {
  constexpr Op kOp = Op::kReduceScatter;
  const Side own = single(kOp, "out", out);
  return issue({.signature = {kOp, out.dtype, reduction.op},
                .in = parts(kOp, "in", in, out, size()),
                .out = own,
                .factor = reduction.factor},
               launch);
}

Work Group::all_to_all(ConstBuffer in, Buffer out, const Launch& launch) {
  constexpr Op kOp = Op::kAllToAll;
  const ConstBuffer part(in.data, in.count / size(), in.dtype);
  if (part.count * size() != in.count) {
    reject("all_to_all: ", in.count, " elements do not divide among ", size(), " ranks");
  }
  return issue({.signature = {kOp, in.dtype},
                .in = parts(kOp, "in", in, part, size()),
                .out = parts(kOp, "out", out, part, size())},
               launch);
}

Work Group::all_to_all(ConstBuffer in, std::span<const std::size_t> in_counts, Buffer out,
                       std::span<const std::size_t> out_counts, const Launch& launch) {
  return issue({.signature = {Op::kAllToAll, in.dtype},
                .in = uneven_parts("in", in, in.dtype, in_counts, size()),
                .out = uneven_parts("out", out, in.dtype, out_counts, size())},
               launch);
}

Work Group::barrier(const Launch& launch) { return issue({.signature = {Op::kBarrier}}, launch); }

Work Group::send(ConstBuffer in, int peer, int tag, const Launch& launch) {
  return issue({.signature = {.op = Op::kSend, .dtype = in.dtype, .root = peer},
                .in = single(Op::kSend, "in", in),
                .tag = tag},
               launch);
}

Work Group::recv(Buffer out, int peer, int tag, const Launch& launch) {
  return issue({.signature = {.op = Op::kRecv, .dtype = out.dtype, .root = peer},
                .out = single(Op::kRecv, "out", out),
                .tag = tag},
               launch);
}

}  // namespace stretto
