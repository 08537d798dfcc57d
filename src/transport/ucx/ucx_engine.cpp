#include "transport/ucx/ucx_engine.h"

#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <tuple>
#include <utility>

#include "base/system.h"
#include "stretto/error.h"

namespace stretto::detail {
namespace {

constexpr auto kStandByInterval = std::chrono::milliseconds(5);
// UCX also has work that is due by time, such as checking that its peers are alive.
constexpr int kLongestWaitMilliseconds = 250;
// UCX reports a lack of descriptors only as some error of input or output, or as a lost peer.
constexpr int kDescriptorsToStart = 24;
constexpr int kDescriptorsToConnect = 2;

// All workers of a process share one thread of UCX's, which accepts connections.
std::atomic<int> workers = 0;
std::atomic<pid_t> process_of_workers = 0;

void count_workers(int change) {
  const int before = workers.fetch_add(change);
  if (before == 0 || before + change == 0) count_library_threads(change);
}

void require_ucxs_thread() {
  if (workers.load() > 0 && process_of_workers.load() != getpid()) {
    throw Error(ErrorKind::kSystem, "its process was forked from one that was using UCX");
  }
  process_of_workers.store(getpid());
  require_threads(1);
}

}  // namespace

UcxEngine::UcxEngine(const UcxLibrary& ucx, const std::string& interface)
    : ucx_(ucx), context_(nullptr, nullptr), worker_(nullptr, ucx.api.worker_destroy) {
  require_descriptors(kDescriptorsToStart);
  require_ucxs_thread();
  const BlockedSignals inherited_by_ucxs_thread;
  sockets_.add_opened_by([&] {
    context_ = make_ucx_context(ucx, interface);
    const ucp::WorkerParams params;
    ucp::Worker* worker = nullptr;
    ucx.check(ucx.api.worker_create(context_.get(), &params, &worker), "create a worker");
    worker_.reset(worker);
  });
  ucx.check(ucx.api.worker_get_efd(worker_.get(), &event_descriptor_), "wait for events");

  const auto on_message = [](void* self, const void* header_bytes, std::size_t size, void* data,
                             std::size_t /*bytes*/, const ucp::Arrival* arrival) {
    UcxEngine& engine = *static_cast<UcxEngine*>(self);
    if (int rank = 0; size == sizeof rank) {  // A probe.
      std::memcpy(&rank, header_bytes, sizeof rank);
      Peer& peer = engine.peers_[rank];
      if (!peer.is_heard && !engine.ucx_.needs_probes()) peer.must_send_probe = true;
      engine.note_arrival(peer);
      return ucp::Status::kOk;
    }
    NetHeader header;
    std::memcpy(static_cast<void*>(&header), header_bytes, sizeof header);
    const bool is_rendezvous = (arrival->recv_attr & ucp::Arrival::kRendezvous) != 0;
    engine.receive(header, data, is_rendezvous);
    return ucp::Status::kOk;
  };
  const ucp::HandlerParams params = {.handler = on_message, .argument = this};
  ucx.check(ucx.api.worker_set_am_recv_handler(worker_.get(), &params), "receive active messages");
  count_workers(1);
}

UcxEngine::~UcxEngine() { UcxEngine::stop(); }

std::string UcxEngine::own_address() const {
  void* address = nullptr;
  std::size_t bytes = 0;
  ucx_.check(ucx_.api.worker_get_address(worker_.get(), &address, &bytes), "get its address");
  std::string copy(static_cast<const char*>(address), bytes);
  ucx_.api.worker_release_address(worker_.get(), address);
  return copy;
}

void UcxEngine::set_addresses(int rank, std::vector<std::string> addresses) {
  rank_ = rank;
  const bool probes = ucx_.needs_probes();
  for (std::string& address : addresses) {
    peers_.push_back({this, static_cast<int>(peers_.size()), std::move(address), probes, probes});
  }
}

void UcxEngine::start(Listener& listener) {
  listener_ = &listener;
  thread_ = start_thread("stretto-ucx", [this] { run(); });
}

void UcxEngine::stop() {
  if (stopping_.exchange(true)) return;
  hand_over();
  ucx_.api.worker_signal(worker_.get());
  if (thread_.joinable()) thread_.join();
  const std::scoped_lock lock(polling_, mutex_);
  for (Peer& peer : peers_) lose(peer);
  close_lost_endpoints();
  worker_.reset();
  context_.reset();
  held_sends_.clear();
  reports_.clear();
  count_workers(-1);
  stopped_.store(true);
}

// Sending and receiving.

void UcxEngine::require_means_to_connect() { require_descriptors(kDescriptorsToConnect); }

// Null if the peer is lost.
ucp::Endpoint* UcxEngine::endpoint_to(Peer& peer) {
  if (peer.endpoint != nullptr || peer.is_lost) return peer.endpoint;
  const auto on_error = [](void* argument, ucp::Endpoint* /*endpoint*/, ucp::Status /*status*/) {
    Peer& failed = *static_cast<Peer*>(argument);
    failed.engine->lose(failed);
  };
  const ucp::EndpointParams params = {
      .address = peer.address.data(), .on_error = on_error, .argument = &peer};
  ucp::Endpoint* endpoint = nullptr;
  if (ucx_.api.ep_create(worker_.get(), &params, &endpoint) != ucp::Status::kOk) {
    lose(peer);
  } else if (peer.is_lost) {
    lost_endpoints_.push_back(endpoint);
  } else {
    peer.endpoint = endpoint;
  }
  return peer.endpoint;
}

void UcxEngine::send(int peer, const NetHeader& header, const NetBuffer& payload, Done done) {
  auto request = std::make_unique<Request>(Request{this, header, payload, std::move(done)});
  bool ok = false;
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_.load()) return;
    Peer& receiver = peers_[peer];
    if (receiver.must_send_probe || receiver.must_receive_probe || held_sends_.contains(peer)) {
      held_sends_[peer].push_back(std::move(request));
      probe_and_release_sends();
      return interrupt_wait();
    }
    ok = post_send(receiver, request);
    if (!ok || !request) interrupt_wait();
  }
  if (request && request->done) request->done(ok);
}

// Takes the request unless it has ended at once. Returns false if it has failed.
bool UcxEngine::post_send(Peer& peer, std::unique_ptr<Request>& request) {
  ucp::Endpoint* const endpoint = endpoint_to(peer);
  if (endpoint == nullptr) return false;
  const ucp::RequestParams params = {.op_attr_mask = ucp::RequestParams::kHasCallback,
                                     .callback = {.sent = finish},
                                     .user_data = request.get()};
  const void* const result =
      ucx_.api.am_send_nbx(endpoint, 0, &request->header, sizeof request->header,
                           request->payload.data(), request->payload.bytes(), &params);
  if (ucp::is_request(result)) std::ignore = request.release();  // `finish` deletes it.
  if (ucp::is_error(result)) lose(peer);
  return !peer.is_lost;
}

// On 1.13 a probe fails until the connection has been made. Newer releases may never send one at
// once, but can safely queue it.
bool UcxEngine::try_to_probe(ucp::Endpoint* endpoint) {
  ucp::RequestParams params;
  if (ucx_.needs_probes()) params.op_attr_mask = ucp::RequestParams::kOnlyAtOnce;
  void* const result = ucx_.api.am_send_nbx(endpoint, 0, &rank_, sizeof rank_, nullptr, 0, &params);
  if (ucp::is_request(result)) ucx_.api.request_free(result);
  return !ucp::is_error(result);
}

// A probe that has failed is tried again after each poll.
void UcxEngine::probe_and_release_sends() {
  for (auto next = held_sends_.begin(); next != held_sends_.end();) {
    const auto held = next++;
    Peer& peer = peers_[held->first];
    if (ucp::Endpoint* const endpoint = endpoint_to(peer);
        endpoint != nullptr && peer.must_send_probe) {
      peer.must_send_probe = !try_to_probe(endpoint);
    }
    if ((peer.must_send_probe || peer.must_receive_probe) && !peer.is_lost) continue;
    for (std::unique_ptr<Request>& request : held->second) {
      const bool ok = post_send(peer, request);
      if (request && request->done) reports_.emplace_back([done = request->done, ok] { done(ok); });
    }
    held_sends_.erase(held);
  }
}

void UcxEngine::note_arrival(Peer& peer) {
  if (std::exchange(peer.is_heard, true)) return;
  peer.must_receive_probe = false;
  try {
    if (peer.must_send_probe) held_sends_.try_emplace(peer.rank);
    sockets_.add_polled_by(event_descriptor_);
  } catch (const std::exception&) {
    lose(peer);
  }
}

void UcxEngine::finish(void* ucx_request, ucp::Status status, void* request) {
  const std::unique_ptr<Request> finished(static_cast<Request*>(request));
  UcxEngine& self = *finished->engine;
  self.ucx_.api.request_free(ucx_request);
  if (!finished->done) return;
  self.reports_.emplace_back(
      [done = std::move(finished->done), status] { done(status == ucp::Status::kOk); });
}

// `data` is the payload in UCX's own buffer, or for a rendezvous its descriptor.
void UcxEngine::receive(const NetHeader& header, void* data, bool is_rendezvous) {
  Peer& peer = peers_[header.from];
  note_arrival(peer);
  if (peer.is_lost) return;
  try {
    auto [buffer, done] = listener_->on_header(header);
    bool ok = true;
    if (is_rendezvous) {
      auto request = std::make_unique<Request>(Request{this, header, buffer, done});
      const auto on_received = [](void* ucx_request, ucp::Status status, std::size_t /*bytes*/,
                                  void* own_request) { finish(ucx_request, status, own_request); };
      const ucp::RequestParams params = {.op_attr_mask = ucp::RequestParams::kHasCallback,
                                         .callback = {.received = on_received},
                                         .user_data = request.get()};
      const void* const result =
          ucx_.api.am_recv_data_nbx(worker_.get(), data, buffer.data(), buffer.bytes(), &params);
      if (ucp::is_request(result)) {
        std::ignore = request.release();  // `finish` deletes it.
        return;
      }
      ok = result == nullptr;
    } else {
      buffer.put(0, data, buffer.bytes());
    }
    reports_.emplace_back([done = std::move(done), ok] { done(ok); });
  } catch (const std::exception&) {
    lose(peer);  // Without the memory for a message, the connection is as good as lost.
  }
}

void UcxEngine::lose(Peer& peer) {
  if (std::exchange(peer.is_lost, true)) return;
  if (peer.endpoint != nullptr) lost_endpoints_.push_back(std::exchange(peer.endpoint, nullptr));
  reports_.emplace_back([this, rank = peer.rank] { listener_->on_lost(rank); });
}

// A forced close fails the endpoint's requests. It is not done inside a callback of UCX's.
void UcxEngine::close_lost_endpoints() {
  const ucp::RequestParams params = {.op_attr_mask = ucp::RequestParams::kHasFlags,
                                     .flags = ucp::RequestParams::kForceClose};
  for (ucp::Endpoint* endpoint : std::exchange(lost_endpoints_, {})) {
    void* const result = ucx_.api.ep_close_nbx(endpoint, &params);
    if (ucp::is_request(result)) ucx_.api.request_free(result);
  }
}

void UcxEngine::disconnect(int peer) {
  const std::scoped_lock lock(mutex_);
  if (stopping_.load()) return;
  lose(peers_[peer]);
  interrupt_wait();
}

// Polling.

// The caller holds `polling_`. Returns whether anything has happened.
bool UcxEngine::progress_and_report() {
  bool has_moved = false;
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_.load()) return false;
    if (is_waiting_for_event_ && !listener_->has_sleepers()) interrupt_wait();
    has_moved = !lost_endpoints_.empty();
    if (has_moved) {
      cancelled_sends_.note_candidates(event_descriptor_);
      close_lost_endpoints();
    }
    const auto progress = [&] { has_moved |= ucx_.api.worker_progress(worker_.get()) > 0; };
    progress();
    if (cancelled_sends_.has_candidates()) cancelled_sends_.repair(progress);
    if (!held_sends_.empty()) probe_and_release_sends();
    // The worker must be armed again after it has been polled with success.
    if (has_moved) interrupt_wait();
    due_reports_.swap(reports_);
  }
  if (due_reports_.empty()) return has_moved;
  for (const auto& report : due_reports_) report();
  due_reports_.clear();
  return true;
}

void UcxEngine::poll() {
  has_poller_.store(true, std::memory_order_relaxed);
  const std::unique_lock lock(polling_, std::try_to_lock);
  if (lock) progress_and_report();
}

void UcxEngine::hand_over() {
  const std::scoped_lock lock(stand_by_mutex_);
  stand_by_ended_.notify_one();
}

void UcxEngine::interrupt_wait() {
  if (std::exchange(is_waiting_for_event_, false)) ucx_.api.worker_signal(worker_.get());
}

void UcxEngine::run() {
  while (!stopping_.load()) {
    stand_by();
    const bool had_sleepers = listener_->has_sleepers();
    std::unique_lock lock(polling_);
    const bool has_moved = progress_and_report();
    lock.unlock();
    // The threads that this has woken are about to poll.
    if (had_sleepers && !listener_->has_sleepers()) has_poller_.store(true);
    if (!has_moved) wait_for_event();
  }
}

void UcxEngine::stand_by() {
  std::unique_lock lock(stand_by_mutex_);
  while (!stopping_.load() && !listener_->has_sleepers() && has_poller_.exchange(false)) {
    stand_by_ended_.wait_for(lock, kStandByInterval);
  }
}

void UcxEngine::wait_for_event() {
  std::unique_lock lock(mutex_);
  const bool has_work = !reports_.empty() || !lost_endpoints_.empty();
  if (has_work || ucx_.api.worker_arm(worker_.get()) != ucp::Status::kOk) return;
  // Arming clears the signal, which `stop` may have sent just before.
  if (stopping_.load()) return;
  is_waiting_for_event_ = true;
  lock.unlock();
  pollfd event = {.fd = event_descriptor_, .events = POLLIN, .revents = 0};
  ::poll(&event, 1, kLongestWaitMilliseconds);
  lock.lock();
  is_waiting_for_event_ = false;
}

}  // namespace stretto::detail
