#include "cuda/device_group.h"

#include "base/errors.h"
#include "collectives/overlap.h"
#include "collectives/route.h"
#include "cuda/links.h"
#include "cuda/peer_buffers.h"
#include "runtime/annotation.h"

namespace stretto::detail::cuda {
namespace {

// Posts the calls' headers, and leaves their end in the record to the Watch.
class HeaderJob final : public Job {
 public:
  HeaderJob(std::span<const Call> calls, int size, StreamId stream,
            const std::shared_ptr<Flight>& flight)
      : flight_(flight) {
    for (const Call& original : calls) {
      Call& call = calls_.emplace_back(original, size).call;
      const bool listed = call.in.pieces != nullptr || call.out.pieces != nullptr;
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
    const auto flight = flight_.lock();
    if (flight) flight->entry.store(last_entry);
    return flight != nullptr;
  }

 private:
  std::deque<OwnedCall> calls_;
  std::size_t next_ = 0;
  std::weak_ptr<Flight> flight_;
};

class Dispatcher final : public DeviceGroup {
 public:
  Dispatcher(std::shared_ptr<Communicator> headers, std::shared_ptr<Device> device,
             const DeviceLimits& limits)
      : context_(std::make_shared<Context>(std::move(headers), std::move(device))),
        headers_(*context_->headers),
        device_(*context_->device),
        watch_(context_->watch),
        limits_(limits) {
    context_->runtime.on_end([weak = std::weak_ptr(context_)](Life end, bool now) {
      const auto context = weak.lock();
      if (context && now) context->watch.stop();
      try {
        if (context && !now && end == Life::kLeft) context->watch.drain([] {});
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the process ends either way.
      }
    });
  }

  ~Dispatcher() override { watch_.stop(); }
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  std::shared_ptr<DeviceWork> issue(std::span<const Call> calls, StreamHandle current, bool async,
                                    std::shared_ptr<const void> owner) override {
    context_->check();
    watch_.sweep();
    for (const Call& call : calls) check_arguments(call);
    const Call& first = calls.front();
    const bool transfers = is_transfer(first.signature.op);
    const auto work = std::make_shared<FlightWork>(context_);
    Flight& flight = *work->flight;
    const std::uint64_t capture = device_.capture_of(current);
    flight.is_send = first.signature.op == Op::kSend;
    flight.captured = capture != 0;
    flight.owner = std::move(owner);
    flight.text = describe(first.signature, longest_piece(first));
    const StreamId named = current_stream();
    const OnStream unnamed(nullptr);
    const std::scoped_lock lock(mutex_);
    {
      const Annotated annotated({.fallback_label = named != nullptr ? *named : std::string_view()});
      flight.header =
          headers_.submit(kind_of(first.signature.op),
                          std::make_unique<HeaderJob>(calls, headers_.size(), named, work->flight));
    }
    watch_.add(work->flight);
    try {
      transfers ? links_.transfer(first, current, *work)
                : collect(calls, lines_[named], {current, capture}, async, *work);
    } catch (const Error& error) {
      flight.note_launch(nullptr);
      throw watch_.fail(Error(error.kind(), cat("gave up: ", error.what())));
    }
    if (!async && transfers) work->wait(current);
    return work;
  }

  void flush() override {
    headers_.flush();
    watch_.drain([&] { context_->runtime.program().check_interrupt(); });
    watch_.sweep();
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
        (call.signature.root == kAnySource || call.signature.root == headers_.rank())) {
      reject(name_of(op), ": a tensor on a GPU needs another rank as its peer");
    }
    if (!is_transfer(op) && output_overlaps_input(call, headers_.rank(), headers_.size())) {
      reject(name_of(op),
             ": on a GPU, the output may overlap the input only in the usual in-place form");
    }
  }

  // Setting up blocks, so first the ranks must be seen to agree.
  template <class Body>
  void set_up(Flight& flight, Body body) {
    refuse_capture(flight);
    flight.header->wait();
    const Annotated hidden({.hidden = true});
    const OnStream aside(intern_stream("CUDA set-up"));
    body();
  }

  void collect(std::span<const Call> calls, Line& line, Place current, bool async,
               FlightWork& work) {
    const auto by_kernel = [&](const Call& call) {
      if (!PeerBuffers::could_serve(call, headers_.size(), limits_)) return false;
      if (!line.buffers) {
        set_up(*work.flight, [&] {
          line.buffers.emplace(headers_, device_, watch_, limits_);
          line.graph_buffers.emplace(headers_, device_, watch_, limits_);
        });
      }
      return line.buffers->usable() && line.graph_buffers->usable();
    };
    for (const Call& call : calls) {
      if (!by_kernel(call) && !nccl_) set_up(*work.flight, [&] { connect_all(); });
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
    work.flight->note_launch(line.last_end);
  }

  void connect_all() {
    device_.with_nccl([&](const Nccl& nccl) {
      Nccl::Id id = headers_.rank() == 0 ? NcclGroup::new_id(nccl) : Nccl::Id();
      const Side side = Side::single(&id, sizeof id);
      headers_.run(Call({Op::kBroadcast}, side, side));
      nccl_ = context_->connect(id, headers_.rank(), headers_.size());
    });
  }

  std::shared_ptr<Context> context_;
  Communicator& headers_;
  Device& device_;
  Watch& watch_;
  DeviceLimits limits_;

  std::mutex mutex_;
  std::map<StreamId, Line> lines_;
  Links links_{context_};
  std::shared_ptr<NcclGroup> nccl_;
};

}  // namespace

std::shared_ptr<DeviceGroup> DeviceGroup::make(std::shared_ptr<Communicator> headers,
                                               std::shared_ptr<Device> device,
                                               const DeviceLimits& limits) {
  Runtime& runtime = *headers->whole().runtime;
  return runtime.owning(new Dispatcher(std::move(headers), std::move(device), limits));
}

}  // namespace stretto::detail::cuda
