#include "cuda/device_group.h"

#include "base/errors.h"
#include "call/overlap.h"
#include "call/route.h"
#include "cuda/links.h"
#include "cuda/peer_buffers.h"
#include "record/annotation.h"

namespace stretto::detail::cuda {
namespace {

// Posts the calls' headers, and leaves their end in the record to the Watchdog.
class HeaderCalls final : public CallSequence {
 public:
  HeaderCalls(std::span<const Call> calls, int size, StreamId stream,
              const std::shared_ptr<InflightOp>& op_in_flight)
      : op_in_flight_(op_in_flight) {
    for (const Call& original : calls) {
      Call& call = calls_.emplace_back(original, size).call;
      const bool listed = call.in.segments != nullptr || call.out.segments != nullptr;
      call.signature.flags |= Signature::kHeaderOnly;
      // NCCL needs another call for a list than for one tensor.
      if (listed && !counts_vary(call.signature.op)) call.signature.flags |= Signature::kListed;
      call.device_stream = stream;
      call.tag = 0;
    }
  }

  const Call* first() const override { return &calls_.front().call; }
  const Call* next() override { return next_ < calls_.size() ? &calls_[next_++].call : nullptr; }

  bool takes_over_end(std::uint64_t last_entry) override {
    const auto op_in_flight = op_in_flight_.lock();
    if (op_in_flight) op_in_flight->entry.store(last_entry);
    return op_in_flight != nullptr;
  }

 private:
  std::deque<OwnedCall> calls_;
  std::size_t next_ = 0;
  std::weak_ptr<InflightOp> op_in_flight_;
};

class Dispatcher final : public DeviceGroup {
 public:
  Dispatcher(std::shared_ptr<Communicator> control_group, std::shared_ptr<Device> device,
             const DeviceLimits& limits)
      : context_(std::make_shared<Context>(std::move(control_group), std::move(device))),
        control_group_(*context_->control_group),
        device_(*context_->device),
        watchdog_(context_->watchdog),
        limits_(limits) {
    context_->runtime.add_exit_hook(context_);
  }

  ~Dispatcher() override { watchdog_.stop(); }
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  std::shared_ptr<DeviceWork> issue(std::span<const Call> calls, StreamHandle current, bool async,
                                    std::shared_ptr<const void> owner) override {
    context_->check();
    watchdog_.sweep();
    for (const Call& call : calls) check_arguments(call);
    const Call& first = calls.front();
    const bool transfers = is_transfer(first.signature.op);
    const auto work = std::make_shared<InflightWork>(context_);
    InflightOp& op_in_flight = *work->op_in_flight;
    const std::uint64_t capture = device_.capture_of(current);
    op_in_flight.is_send = first.signature.op == Op::kSend;
    op_in_flight.captured = capture != 0;
    op_in_flight.owner = std::move(owner);
    op_in_flight.text = describe(first.signature, longest_segment(first));
    const StreamId named = current_stream();
    const OnStream unnamed(nullptr);
    const std::scoped_lock lock(mutex_);
    {
      const Annotated annotated({.fallback_label = named != nullptr ? *named : std::string_view()});
      op_in_flight.header = control_group_.submit(
          kind_of(first.signature.op),
          std::make_unique<HeaderCalls>(calls, control_group_.size(), named, work->op_in_flight));
    }
    watchdog_.add(work->op_in_flight);
    try {
      transfers ? links_.transfer(first, current, *work)
                : collect(calls, lines_[named], {current, capture}, async, *work);
    } catch (const Error& error) {
      op_in_flight.note_launch(nullptr);
      throw watchdog_.fail(Error(error.kind(), cat("gave up: ", error.what())));
    }
    if (!async && transfers) work->wait(current);
    return work;
  }

  void flush() override {
    control_group_.flush();
    watchdog_.drain([&] { context_->runtime.hooks().check_interrupt(); });
    watchdog_.sweep();
  }

 private:
  struct Place {
    StreamHandle stream = nullptr;
    std::uint64_t capture = 0;
  };

  // A stretto::Stream's collectives.
  struct Line {
    std::shared_ptr<void> stream;
    std::optional<PeerBuffers> buffers;
    std::optional<PeerBuffers> graph_buffers;  // A replay is ordered against none of our calls.
    Place last;
    Device::Event last_end;
  };

  void check_arguments(const Call& call) const {
    const Op op = call.signature.op;
    check_nccl_can(call);
    if (is_transfer(op) &&
        (call.signature.root == kAnySource || call.signature.root == control_group_.rank())) {
      reject(name_of(op), ": a tensor on a GPU needs another rank as its peer");
    }
    if (!is_transfer(op) &&
        output_overlaps_input(call, control_group_.rank(), control_group_.size())) {
      reject(name_of(op),
             ": on a GPU, the output may overlap the input only in the usual in-place form");
    }
  }

  // Setting up blocks, so first the ranks must be seen to agree.
  template <class Body>
  void set_up(InflightOp& op_in_flight, Body body) {
    refuse_capture(op_in_flight);
    op_in_flight.header->wait();
    const Annotated hidden({.hidden = true});
    const OnStream aside(intern_stream("CUDA set-up"));
    body();
  }

  void collect(std::span<const Call> calls, Line& line, Place current, bool async,
               InflightWork& work) {
    const auto by_kernel = [&](const Call& call) {
      if (!PeerBuffers::could_serve(call, control_group_.size(), limits_)) return false;
      if (!line.buffers) {
        set_up(*work.op_in_flight, [&] {
          line.buffers.emplace(control_group_, device_, watchdog_, limits_);
          line.graph_buffers.emplace(control_group_, device_, watchdog_, limits_);
        });
      }
      return line.buffers->usable() && line.graph_buffers->usable();
    };
    for (const Call& call : calls) {
      if (!by_kernel(call) && !nccl_) set_up(*work.op_in_flight, [&] { connect_all(); });
    }
    if (async && !line.stream) line.stream = device_.new_stream();
    const StreamHandle stream = async ? line.stream.get() : current.stream;
    if (async) device_.wait(stream, device_.record(current.stream));
    // An event cannot cross the edge of a capture, and the program synchronises there.
    if (line.last_end && line.last.stream != stream && line.last.capture == current.capture)
      device_.wait(stream, line.last_end);
    const auto& buffers = current.capture != 0 ? line.graph_buffers : line.buffers;
    for (const Call& call : calls) {
      work.fused = by_kernel(call);
      if (work.fused && buffers) {
        buffers->launch(call, stream);
      } else {
        device_.with_nccl([&](const Nccl&) { nccl_->enqueue(call, stream); });
      }
    }
    line.last = {stream, current.capture};
    line.last_end = device_.record(stream);
    work.op_in_flight->note_launch(line.last_end);
  }

  void connect_all() {
    device_.with_nccl([&](const Nccl& nccl) {
      Nccl::Id id = control_group_.rank() == 0 ? NcclGroup::new_id(nccl) : Nccl::Id();
      const BufferList side = BufferList::single(&id, sizeof id);
      control_group_.run(Call({Op::kBroadcast}, side, side));
      nccl_ = context_->connect(id, control_group_.rank(), control_group_.size());
    });
  }

  std::shared_ptr<Context> context_;
  Communicator& control_group_;
  Device& device_;
  Watchdog& watchdog_;
  DeviceLimits limits_;

  std::mutex mutex_;
  std::map<StreamId, Line> lines_;
  Links links_{context_};
  std::shared_ptr<NcclGroup> nccl_;
};

}  // namespace

std::shared_ptr<DeviceGroup> DeviceGroup::make(std::shared_ptr<Communicator> control_group,
                                               std::shared_ptr<Device> device,
                                               const DeviceLimits& limits) {
  Runtime& runtime = control_group->runtime();
  return runtime.owning(new Dispatcher(std::move(control_group), std::move(device), limits));
}

}  // namespace stretto::detail::cuda
