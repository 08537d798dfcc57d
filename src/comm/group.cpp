// Checks the buffers of the public calls, and turns them into Calls.
#include "stretto/group.h"

#include "base/errors.h"
#include "call/cpp_sites.h"
#include "comm/communicator.h"

namespace stretto {
namespace {

using detail::BufferList;
using detail::Call;
using detail::name_of;
using detail::Op;
using detail::reject;

bool is_known(DType dtype) { return static_cast<std::size_t>(dtype) < detail::kDTypes.size(); }

[[noreturn, gnu::cold, gnu::noinline]] void reject_buffer(Op op, const char* name,
                                                          const ConstBuffer buffer, DType dtype,
                                                          std::size_t count) {
  if (!is_known(buffer.dtype)) {
    reject(name_of(op), ": ", name, " has the unknown dtype ", static_cast<int>(buffer.dtype));
  }
  if (buffer.dtype != dtype || buffer.count != count) {
    reject(name_of(op), ": ", name, " is ", name_of(buffer.dtype), "[", buffer.count,
           "], but must be ", name_of(dtype), "[", count, "]");
  }
  reject(name_of(op), ": ", name, " is null, but has ", count, " elements");
}

[[gnu::always_inline]] inline void check_buffer(Op op, const char* name, const ConstBuffer& buffer,
                                                DType dtype, std::size_t count) {
  if (!is_known(buffer.dtype) || buffer.dtype != dtype || buffer.count != count ||
      (buffer.data == nullptr && count != 0)) {
    reject_buffer(op, name, {buffer.data, buffer.count, buffer.dtype}, dtype, count);
  }
}

[[gnu::always_inline]] inline BufferList single(Op op, const char* name, const ConstBuffer& buffer,
                                                const ConstBuffer& like) {
  check_buffer(op, name, buffer, like.dtype, like.count);
  return BufferList::single(buffer.data, buffer.count);
}

[[gnu::always_inline]] inline BufferList single(Op op, const char* name,
                                                const ConstBuffer& buffer) {
  return single(op, name, buffer, buffer);
}

// A buffer with a part like `part` for each rank.
[[gnu::always_inline]] inline BufferList parts(Op op, const char* name, const ConstBuffer& buffer,
                                               const ConstBuffer& part, int size) {
  check_buffer(op, name, buffer, part.dtype, part.count * size);
  return BufferList::strided(buffer.data, part.count, part.count * detail::size_of(part.dtype));
}

std::vector<detail::Segment> uneven_parts(const char* name, ConstBuffer buffer, DType dtype,
                                          std::span<const std::size_t> counts, int size) {
  const BufferList whole = single(Op::kAllToAll, name, buffer, {nullptr, buffer.count, dtype});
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
  std::vector<detail::Segment> segments;
  segments.reserve(size);
  std::byte* next = whole.data;
  for (const std::size_t count : counts) {
    segments.push_back({next, count});
    next += count * detail::size_of(dtype);
  }
  return segments;
}

}  // namespace

Group::Group(Store& store, int rank, int size, const GroupOptions& options)
    : Group(detail::Communicator::join({.rank = rank, .size = size, .options = options}, store)) {}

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
  GroupOptions options = communicator().options();
  options.name = name;
  return Group(communicator().subgroup(ranks, std::move(options)));
}

Group Group::shrink() { return Group(communicator().shrink()); }

Work Group::start(const Call& call, const Launch& launch) {
  validate(call, size());
  Work work;
  work.task_ = communicator().submit(
      kind_of(call.signature.op), std::make_unique<detail::SingleCall>(call, size(), launch.owner));
  return work;
}

[[gnu::always_inline]] inline Work Group::issue(const Call& call, const Launch& launch) {
  call.site = detail::CppSites::site_of(launch.site);
  if (launch.async) return start(call, launch);
  return Work(communicator().run(call));
}

Work Group::all_reduce(const ConstBuffer& in, const Buffer& out, Reduction reduction,
                       const Launch& launch) {
  constexpr Op kOp = Op::kAllReduce;
  Call call({kOp, in.dtype, reduction.op}, single(kOp, "in", in), single(kOp, "out", out, in));
  call.factor = reduction.factor;
  return issue(call, launch);
}

Work Group::all_reduce_add(const ConstBuffer& in, const ConstBuffer& residual, const Buffer& out,
                           const Launch& launch) {
  constexpr Op kOp = Op::kAllReduce;
  Call call({kOp, in.dtype}, single(kOp, "in", in), single(kOp, "out", out, in));
  call.residual = single(kOp, "residual", residual, in).data;
  return issue(call, launch);
}

Work Group::reduce(const ConstBuffer& in, const Buffer& out, int root, Reduction reduction,
                   const Launch& launch) {
  constexpr Op kOp = Op::kReduce;
  Call call({kOp, in.dtype, reduction.op, 0, root}, single(kOp, "in", in));
  if (root == rank()) call.out = single(kOp, "out", out, in);
  call.factor = reduction.factor;
  return issue(call, launch);
}

Work Group::broadcast(const Buffer& data, int root, const Launch& launch) {
  const BufferList side = single(Op::kBroadcast, "data", data);
  return issue(Call({.op = Op::kBroadcast, .dtype = data.dtype, .root = root}, side, side), launch);
}

Work Group::scatter(const ConstBuffer& in, const Buffer& out, int root, const Launch& launch) {
  constexpr Op kOp = Op::kScatter;
  Call call({.op = kOp, .dtype = out.dtype, .root = root}, {}, single(kOp, "out", out));
  if (root == rank()) call.in = parts(kOp, "in", in, out, size());
  return issue(call, launch);
}

Work Group::gather(const ConstBuffer& in, const Buffer& out, int root, const Launch& launch) {
  constexpr Op kOp = Op::kGather;
  Call call({.op = kOp, .dtype = in.dtype, .root = root}, single(kOp, "in", in));
  if (root == rank()) call.out = parts(kOp, "out", out, in, size());
  return issue(call, launch);
}

Work Group::all_gather(const ConstBuffer& in, const Buffer& out, const Launch& launch) {
  constexpr Op kOp = Op::kAllGather;
  const BufferList own = single(kOp, "in", in);
  return issue(Call({kOp, in.dtype}, own, parts(kOp, "out", out, in, size())), launch);
}

Work Group::reduce_scatter(const ConstBuffer& in, const Buffer& out, Reduction reduction,
                           const Launch& launch) {
  constexpr Op kOp = Op::kReduceScatter;
  const BufferList own = single(kOp, "out", out);
  Call call({kOp, out.dtype, reduction.op}, parts(kOp, "in", in, out, size()), own);
  call.factor = reduction.factor;
  return issue(call, launch);
}

Work Group::all_to_all(const ConstBuffer& in, const Buffer& out, const Launch& launch) {
  constexpr Op kOp = Op::kAllToAll;
  const BufferList whole = single(kOp, "in", in);
  const auto ranks = static_cast<std::uint32_t>(size());
  // Older CPUs divide 64 bits three times as slowly.
  const std::size_t count = whole.count >> 32 == 0 ? static_cast<std::uint32_t>(whole.count) / ranks
                                                   : whole.count / ranks;
  if (count * ranks != in.count) {
    reject("all_to_all: ", in.count, " elements do not divide among ", ranks, " ranks");
  }
  const ConstBuffer part(in.data, count, in.dtype);
  return issue(Call({kOp, in.dtype}, parts(kOp, "in", in, part, size()),
                    parts(kOp, "out", out, part, size())),
               launch);
}

Work Group::all_to_all(const ConstBuffer& in, std::span<const std::size_t> in_counts,
                       const Buffer& out, std::span<const std::size_t> out_counts,
                       const Launch& launch) {
  const auto sent = uneven_parts("in", in, in.dtype, in_counts, size());
  const auto received = uneven_parts("out", out, in.dtype, out_counts, size());
  if (in_counts[rank()] != out_counts[rank()]) {
    reject("all_to_all: this rank's own part has ", in_counts[rank()],
           " elements in the input, but ", out_counts[rank()], " in the output");
  }
  return issue(
      Call({Op::kAllToAll, in.dtype}, BufferList::listed(sent), BufferList::listed(received)),
      launch);
}

Work Group::barrier(const Launch& launch) { return issue(Call(), launch); }

Work Group::send(const ConstBuffer& in, int peer, int tag, const Launch& launch) {
  Call call({.op = Op::kSend, .dtype = in.dtype, .root = peer}, single(Op::kSend, "in", in));
  call.tag = tag;
  return issue(call, launch);
}

Work Group::recv(const Buffer& out, int peer, int tag, const Launch& launch) {
  Call call({.op = Op::kRecv, .dtype = out.dtype, .root = peer}, {}, single(Op::kRecv, "out", out));
  call.tag = tag;
  return issue(call, launch);
}

}  // namespace stretto
