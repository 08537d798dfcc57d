#include "cuda/nccl.h"

#include <thread>

#include "base/library.h"
#include "call/route.h"
#include "cuda/formats.h"
#include "cuda/symbols.h"

namespace stretto::detail::cuda {
namespace {

void check(const Nccl& nccl, int result) {
  if (result != 0)
    throw Error(ErrorKind::kSystem,
                cat("NCCL failed: ", nccl.error_text(result), "; NCCL_DEBUG=WARN tells more"));
}

struct Arithmetic {
  Nccl::Type type;
  Nccl::Fold fold;
  std::size_t parts;  // Two for a complex number.
};

std::optional<Arithmetic> arithmetic_of(Signature signature) {
  using enum ReduceOp;
  constexpr std::array<std::pair<DType, Nccl::Type>, 14> kTypes = {
      {{DType::kBool, Nccl::kUInt8},
       {DType::kInt8, Nccl::kInt8},
       {DType::kUInt8, Nccl::kUInt8},
       {DType::kInt32, Nccl::kInt32},
       {DType::kUInt32, Nccl::kUInt32},
       {DType::kInt64, Nccl::kInt64},
       {DType::kUInt64, Nccl::kUInt64},
       {DType::kFloat16, Nccl::kHalf},
       {DType::kBFloat16, Nccl::kBFloat},
       {DType::kFloat32, Nccl::kFloat},
       {DType::kFloat64, Nccl::kDouble},
       {DType::kComplex32, Nccl::kHalf},
       {DType::kComplex64, Nccl::kFloat},
       {DType::kComplex128, Nccl::kDouble}}};
  const auto* type =
      std::ranges::find(kTypes, signature.dtype, &std::pair<DType, Nccl::Type>::first);
  const bool complex = info(signature.dtype).category == Category::kComplex;
  ReduceOp op = signature.reduction;
  if (signature.dtype == DType::kBool && op != kBitXor)
    op = op == kSum || op == kMax || op == kBitOr ? kMax : kMin;
  if (type == kTypes.end() || (op >= kBitAnd && op <= kBitXor) || (complex && op == kProduct))
    return std::nullopt;
  const Nccl::Fold fold = op == kProduct ? Nccl::kProduct
                          : op == kMax   ? Nccl::kMax
                          : op == kMin   ? Nccl::kMin
                          : op == kAvg   ? Nccl::kAvg
                                         : Nccl::kSum;
  return Arithmetic{type->second, fold, complex ? 2U : 1U};
}

// In its low bytes.
std::uint64_t factor_as(Nccl::Type type, double factor) {
  const auto narrow = static_cast<float>(factor);
  if (type == Nccl::kDouble) return same_bits<std::uint64_t>(factor);
  return type == Nccl::kFloat  ? Float32::narrow(narrow)
         : type == Nccl::kHalf ? Float16::narrow(narrow)
                               : BFloat16::narrow(narrow);
}

}  // namespace

const Nccl& system_nccl() {
  static const Nccl nccl = [] {
    const Library library("libnccl.so.2", "CUDA tensors need");
    Nccl found{};
#define STRETTO_FIND(member, symbol) library.find(found.member, #symbol)
    STRETTO_NCCL_SYMBOLS(STRETTO_FIND);
#undef STRETTO_FIND
    return found;
  }();
  return nccl;
}

void check_nccl_can(const Call& call) {
  const Signature signature = call.signature;
  if (!reduces(signature.op) || arithmetic_of(signature)) return;
  reject(name_of(signature.op), ": NCCL has no ", name_of(signature.reduction), " for ",
         name_of(signature.dtype), "; use a tensor on the CPU");
}

Nccl::Id NcclGroup::new_id(const Nccl& nccl) {
  Nccl::Id id{};
  check(nccl, nccl.unique_id(&id));
  return id;
}

NcclGroup::NcclGroup(const Nccl& nccl, const Nccl::Id& id, int rank, int size)
    : nccl_(nccl), rank_(rank), size_(size) {
  check(nccl, nccl.connect(&comm_, size, id, rank));
}

void NcclGroup::enqueue(const Call& call, StreamHandle stream) {
  const std::scoped_lock lock(mutex_);
  if (aborted_.load()) throw Error(ErrorKind::kAborted, "NCCL has been aborted");
  reduces(call.signature.op) ? enqueue_reduction(call, stream) : enqueue_move(call, stream);
}

void NcclGroup::enqueue_reduction(const Call& call, StreamHandle stream) {
  auto [type, fold, parts] = arithmetic_of(call.signature).value_or(Arithmetic());
  const bool scales = call.signature.reduction == ReduceOp::kPremulSum;
  std::uint64_t factor = factor_as(type, call.factor);
  if (scales) check(nccl_, nccl_.make_premul(&fold, &factor, type, Nccl::kFactorOnHost, comm_));
  const auto [in, out] = std::pair(call.in.data, call.out.data);
  const std::size_t count = call.in.count * parts;
  int result = 0;
  if (call.signature.op == Op::kAllReduce) {
    result = nccl_.all_reduce(in, out, count, type, fold, comm_, stream);
  } else if (call.signature.op == Op::kReduce) {
    result = nccl_.reduce(in, out, count, type, fold, call.signature.root, comm_, stream);
  } else {
    check(nccl_, nccl_.begin_group());
    for (int root = 0; root < size_ && result == 0 && call.in.segments != nullptr; ++root) {
      const Segment segment = call.in.at(root);
      result = nccl_.reduce(segment.data, root == rank_ ? out : nullptr, segment.count * parts,
                            type, fold, root, comm_, stream);
    }
    if (call.in.segments == nullptr)
      result = nccl_.reduce_scatter(in, out, count, type, fold, comm_, stream);
    result = std::max(nccl_.end_group(), result);
  }
  if (scales) nccl_.drop_premul(fold, comm_);
  check(nccl_, result);
}

void NcclGroup::enqueue_move(const Call& call, StreamHandle stream) {
  const auto [op, dtype, reduction, flags, root] = call.signature;
  const std::size_t item = size_of(dtype);
  const Route route(call, rank_);
  int result = 0;
  const auto note = [&](int latest) { result = std::max(result, latest); };
  const auto send = [&](Segment segment, int peer) {
    if (segment.count > 0)
      note(nccl_.send(segment.data, segment.count * item, Nccl::kUInt8, peer, comm_, stream));
  };
  const auto receive = [&](Segment segment, int peer) {
    if (segment.count > 0)
      note(nccl_.receive(segment.data, segment.count * item, Nccl::kUInt8, peer, comm_, stream));
  };
  check(nccl_, nccl_.begin_group());
  if (op == Op::kSend) send(call.in.at(0), root);
  if (op == Op::kRecv) receive(call.out.at(0), root);
  if (op == Op::kBroadcast)
    note(nccl_.broadcast(call.in.data, call.out.data, call.out.count * item, Nccl::kUInt8, root,
                         comm_, stream));
  const bool whole = op == Op::kAllGather && call.out.segments == nullptr;
  if (whole)
    note(nccl_.all_gather(call.in.data, call.out.data, call.in.count * item, Nccl::kUInt8, comm_,
                          stream));
  for (int peer = 0; peer < size_ && (counts_vary(op) || (op == Op::kAllGather && !whole));
       ++peer) {
    if (peer == rank_ && route.sent_to(peer).data == route.received_from(peer).data) continue;
    send(route.sent_to(peer), peer);
    receive(route.received_from(peer), peer);
  }
  note(nccl_.end_group());
  check(nccl_, result);
}

void NcclGroup::check_health() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  int result = 0;
  if (lock && !aborted_.load()) nccl_.async_error(comm_, &result);
  check(nccl_, result);
}

// A call that is still inside after a second is blocked, and only the abort can end it.
void NcclGroup::abort() {
  if (aborted_.exchange(true)) return;
  std::unique_lock lock(mutex_, std::defer_lock);
  for (int tries = 0; tries < 1000 && !lock.try_lock(); ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  nccl_.abort(comm_);
}

}  // namespace stretto::detail::cuda
