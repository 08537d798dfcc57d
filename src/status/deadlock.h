#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "status/peer_process.h"
#include "status/process_waits.h"
#include "status/status_page.h"

namespace stretto::detail {

// A blocked call, and the process of each rank that it awaits. The detector fills in `awaited`.
struct CallAndPeers {
  BlockedCall call;
  std::vector<PeerProcess> peers;
};

// Finds out whether this process is part of a cycle of waits, on one host or across several.
//
// An episode is a stretch of time in which nothing moves in a process. During one, the process
// polls its calls at intervals, and publishes whom they await. It reads the same from the processes
// that it awaits, through shared memory or by asking over the network, and passes on what those
// have heard. So it talks only to peers that it is connected to in any case.
//
// A cycle in what it hears proves nothing by itself: the news may be old, and the awaited data may
// be on its way. So a process P confirms each process Q that it awaits. P must see Q poll twice
// more in one episode, and must then find nothing to do in a poll of its own. The second of Q's
// polls began after all that P had sent was there, and P's poll began after all that Q had sent was
// there; on the network, a question and its answer travel behind the data. Now take a set of
// processes in which every call of each member needs another member, each has confirmed the very
// episodes of the others that are in the set, and no thread can make a call. The first of them to
// move would need something that another has sent during its episode, and that one would have moved
// earlier. So none ever moves, however old the news is. A process begins a new episode when its
// threads become unable to make a call, because they may have made one just before that.
class DeadlockDetector {
 public:
  explicit DeadlockDetector(ProcessStatus& status)
      : status_(status), known_{status.endpoint().address().id} {}

  // Ends the episode, because something has moved.
  void withdraw();

  struct Outcome {
    // It waits only for processes that seem to be stuck, so its threads are worth examining.
    bool is_suspicious = false;
    // A confirmed cycle through this process, in which each process has a thread that waits.
    Cycle cycle = {};
    // No thread can break that cycle.
    bool is_certain = false;
  };

  // Call it right after a poll of all calls has found nothing to do. `threads` must have been
  // examined before that poll, and `duration` is how long nothing has moved.
  Outcome poll(std::vector<CallAndPeers> calls, ThreadState threads, Duration duration);

  // Whether the last poll has heard of a process for the first time.
  bool is_learning() const { return is_learning_; }

 private:
  // What this process has seen of one that it awaits, during its own present episode.
  struct Sighting {
    std::uint64_t episode = 0;
    std::uint64_t first_polls = 0;
    bool has_polled_twice = false;
  };

  struct RemotePeer {
    NodeId id = 0;  // It is zero until the first answer.
    PendingAnswer answer;
  };

  void begin_episode();
  NodeId id_of(const PeerProcess& peer);
  void hear_from(const PeerProcess& peer);
  void merge(KnownWaits news);
  void keep_only_reachable();
  WaitGraph stuck_graph(ThreadState least, bool confirmed_only) const;
  Outcome judge();
  void publish();

  ProcessStatus& status_;
  KnownWaits known_;
  std::map<NodeId, Sighting> sightings_;
  std::map<PeerProcess::RemoteKey, RemotePeer> remote_peers_;
  bool is_learning_ = false;
};

}  // namespace stretto::detail
