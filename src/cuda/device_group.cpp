#include "cuda/device_group.h"

#include "base/errors.h"
#include "collectives/overlap.h"
#include "collectives/route.h"
#include "cuda/aside.h"
#include "cuda/peer_buffers.h"
#include "runtime/annotation.h"
#include "runtime/host_work.h"
#include "runtime/runtime.h"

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

// Puts the calling thread's calls on a stream, or on none.
class OnStream {
 public:
  explicit OnStream(StreamId stream) : outer_(set_current_stream(stream)) {}
  ~OnStream() { set_current_stream(outer_); }
  OnStream(const OnStream&) = delete;
  OnStream& operator=(const OnStream&) = delete;

 private:
  StreamId outer_;
};

// What a group and its works share.
struct Context {
  Context(std::shared_ptr<Communicator> headers, std::shared_ptr<Device> device)
      : headers(std::move(headers)),
        device(std::move(device)),
        runtime(*this->headers->whole().runtime),
        watch(*this->headers, this->device) {}

  void check() const {
    runtime.check_not_forked();
    if (const auto failure = headers->failure()) throw Error(*failure);
  }

  // A rank that dies meanwhile would leave NCCL waiting for ever. The watch sees that, and the
  // time.
  std::shared_ptr<NcclGroup> connect(const Nccl::Id& id, int rank, int size) {
    const auto made = std::make_shared<std::shared_ptr<NcclGroup>>();
    run_aside(
        [=, device = device] {
          device->with_nccl(
              [&](const Nccl& nccl) { *made = std::make_shared<NcclGroup>(nccl, id, rank, size); });
        },
        [&] {
          check();
          runtime.program().check_interrupt();
          return true;
        });
    return watch.adopt(*made);
  }

  std::shared_ptr<Communicator> headers;
  std::shared_ptr<Device> device;
  Runtime& runtime;
  Watch watch;
};

class FlightWork final : public DeviceWork {
 public:
  explicit FlightWork(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void order(StreamHandle stream) override {
    if (launch) launch->wait();
    std::unique_lock lock(flight->mutex);
    const Device::Event event = flight->end;
    lock.unlock();
    if (event) context_->device->wait(stream, event);
    context_->check();
  }

  void wait(StreamHandle stream) override {
    flight->header->note_wait();
    // A receive's header then counts as awaited, so that a sender who never comes is named.
    if (flight->header->kind() == TaskKind::kTransfer) flight->header->on_done([] {});
    order(stream);
    std::shared_ptr<const void> owner;  // Dropped after the lock is gone.
    const std::scoped_lock lock(flight->mutex);
    owner.swap(flight->owner);
  }

  bool is_done() override { return flight->landed.load() || context_->headers->failure(); }
  bool added_residual() const override { return fused; }

  std::shared_ptr<Flight> flight = std::make_shared<Flight>();
  std::shared_ptr<Task> launch;  // If that had to be put off.
  bool fused = false;

 private:
  std::shared_ptr<Context> context_;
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
    flight.captured = capture != 0;
    flight.owner = std::move(owner);
    flight.text = describe(first.signature, longest_piece(first));
    const StreamId named = current_stream();
    const OnStream unnamed(nullptr);
    const std::scoped_lock lock(mutex_);
    {
      const Annotated annotated({.fallback_label = named != nullptr ? *named : std::string_view()});
      flight.header =
          headers_.submit(transfers ? TaskKind::kTransfer : TaskKind::kCollective,
                          std::make_unique<HeaderJob>(calls, headers_.size(), named, work->flight));
    }
    watch_.add(work->flight);
    try {
      transfers ? transfer(first, current, *work)
                : collect(calls, lines_[named], {current, capture}, async, *work);
    } catch (const Error& error) {
      flight.note_launch(nullptr);
      throw watch_.fail(Error(error.kind(), cat("gave up: ", error.what())));
    }
    if (!async && transfers) work->wait(current);
    return work;
  }

  void flush() override {
    while (!watch_.is_idle() && !headers_.failure()) {
      context_->runtime.program().check_interrupt();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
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

  // The sends to one rank, or the receives from it. With a stream and a communicator to themselves,
  // they wait for no others.
  struct Link {
    std::shared_ptr<void> stream;
    std::shared_ptr<NcclGroup> nccl;
    std::shared_ptr<Task> last_put_off;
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

  static void refuse_capture(const Flight& flight) {
    if (flight.captured)
      throw Error(ErrorKind::kAborted,
                  cat(flight.text, " must run once on its stream before a graph captures it"));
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

  // The sender is rank 0 of a link's communicator. Each end waits to hear from the other first, so
  // that a rank which never comes is named here, and NCCL is not left waiting for it.
  static void connect_link(Context& context, Link& link, bool sends, int peer) {
    const Annotated hidden({.hidden = true});
    context.device->with_nccl([&](const Nccl& nccl) {
      Nccl::Id id = sends ? NcclGroup::new_id(nccl) : Nccl::Id();
      for (const bool forth : {true, false}) {
        const Side side = Side::single(&id, sizeof id);
        Call call = sends == forth ? Call({.op = Op::kSend, .root = peer}, side)
                                   : Call({.op = Op::kRecv, .root = peer}, {}, side);
        call.tag = forth ? kIdTag : kAnswerTag;
        context.headers->run(call);
      }
      link.nccl = context.connect(id, sends ? 0 : 1, 2);
    });
  }

  void transfer(Call call, StreamHandle current, FlightWork& work) {
    const bool sends = call.signature.op == Op::kSend;
    const int peer = std::exchange(call.signature.root, sends ? 1 : 0);
    std::shared_ptr<Link>& link = links_[{sends, peer}];
    const bool ready = link && link->last_put_off->done();
    if (!ready) refuse_capture(*work.flight);
    if (!link) link = std::make_shared<Link>(Link{device_.new_stream(), {}, {}});
    const auto launch = [=, context = context_, link = link, start = device_.record(current),
                         flight = work.flight] {
      Device::Event end;
      try {
        if (!link->nccl) connect_link(*context, *link, sends, peer);
        context->device->wait(link->stream.get(), start);
        context->device->with_nccl(
            [&](const Nccl&) { link->nccl->enqueue(call, link->stream.get()); });
        end = context->device->record(link->stream.get());
      } catch (const Error& error) {
        context->watch.fail(Error(error.kind(), cat("gave up: ", error.what())));
      }
      flight->note_launch(end);
    };
    if (ready) return launch();
    const StreamId queue =
        intern_stream(cat("CUDA link ", headers_.id(), sends ? " to " : " from ", peer));
    work.launch = link->last_put_off = run_on_host(context_->runtime, queue, launch);
  }

  std::shared_ptr<Context> context_;
  Communicator& headers_;
  Device& device_;
  Watch& watch_;
  DeviceLimits limits_;

  std::mutex mutex_;
  std::map<StreamId, Line> lines_;
  std::map<std::pair<bool, int>, std::shared_ptr<Link>> links_;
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
