#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "transport/net/engine.h"
#include "transport/net/parents_sockets.h"
#include "transport/ucx/cancelled_sends.h"
#include "transport/ucx/ucx_context.h"

namespace stretto::detail {

// The engine over UCX's active messages, with one worker and an endpoint for each peer in use.
//
// UCX moves bytes only while it is polled. A thread that waits for the network polls, so a message
// reaches it with no thread in between. Meanwhile the engine's own thread stands by, because each
// message would otherwise wake it for nothing. It takes over when a waiting thread goes to sleep,
// or when nobody has polled for a few milliseconds, and then sleeps on the worker's descriptor.
//
// UCX's callbacks run under `mutex_`. They only queue their reports, which the poller makes after
// it has released that mutex, so that the Listener may send.
//
// The first ordinary message on an endpoint makes UCX exchange identifiers with the peer. UCX 1.13
// aborts if an endpoint is closed or fails while its reply in that exchange waits for the TCP
// connection. So on 1.13 both ends first send a probe of 4 bytes, which needs no identifiers, and
// hold their messages back until they have the other's. On a newer release, a rank only answers
// probes.
class UcxEngine final : public NetEngine {
 public:
  // Throws kSystem if UCX cannot start. See make_ucx_context for `interface`.
  UcxEngine(const UcxLibrary& ucx, const std::string& interface);
  ~UcxEngine() override;
  UcxEngine(const UcxEngine&) = delete;
  UcxEngine& operator=(const UcxEngine&) = delete;

  std::string own_address() const;
  // Takes this rank's number and each rank's own_address. Call it before `start`.
  void set_addresses(int rank, std::vector<std::string> addresses);

  Traits traits() const override {
    return {.connects_lazily = true, .is_polled = true, .chunk_bytes = kUcxChunkBytes};
  }
  void start(Listener& listener) override;
  void require_means_to_connect() override;
  void send(int peer, const NetHeader& header, const NetBuffer& payload, Done done) override;
  void disconnect(int peer) override;
  void poll() override;
  void hand_over() override;
  void stop() override;
  bool stopped() const override { return stopped_.load(); }

 private:
  // A send or a rendezvous receive that UCX has not finished.
  struct Request {
    UcxEngine* engine;
    NetHeader header;
    NetBuffer payload;
    Done done;
  };

  struct Peer {
    UcxEngine* engine = nullptr;
    int rank = 0;
    std::string address = {};
    bool must_send_probe = false;
    bool must_receive_probe = false;
    ucp::Endpoint* endpoint = nullptr;
    bool is_heard = false;
    bool is_lost = false;
  };

  void run();
  void stand_by();
  void wait_for_event();
  bool progress_and_report();

  // These need `mutex_`.
  ucp::Endpoint* endpoint_to(Peer& peer);
  bool post_send(Peer& peer, std::unique_ptr<Request>& request);
  bool try_to_probe(ucp::Endpoint* endpoint);
  void probe_and_release_sends();
  void note_arrival(Peer& peer);
  void lose(Peer& peer);
  void close_lost_endpoints();
  void receive(const NetHeader& header, void* data, bool is_rendezvous);
  void interrupt_wait();
  static void finish(void* ucx_request, ucp::Status status, void* request);

  const UcxLibrary& ucx_;
  UcxContext context_;
  std::unique_ptr<ucp::Worker, void (*)(ucp::Worker*)> worker_;
  int rank_ = 0;
  int event_descriptor_ = -1;
  ParentsSockets sockets_;
  Listener* listener_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> stopped_ = false;

  std::mutex polling_;  // Held by one poller until it has made its reports, to keep them in order.
  std::vector<std::function<void()>> due_reports_;

  std::mutex mutex_;  // Guards the worker, and the members up to the next mutex.
  std::vector<Peer> peers_;
  // By peer, until the probes have been exchanged.
  std::map<int, std::vector<std::unique_ptr<Request>>> held_sends_;
  std::vector<ucp::Endpoint*> lost_endpoints_;
  std::vector<std::function<void()>> reports_;
  bool is_waiting_for_event_ = false;
  CancelledSends cancelled_sends_;

  std::mutex stand_by_mutex_;
  std::condition_variable stand_by_ended_;
  std::atomic<bool> has_poller_ = false;
  std::thread thread_;
};

}  // namespace stretto::detail
