#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "comm/communicator.h"
#include "watch/call_log.h"

namespace stretto::detail::watch {

// Checks and explains the calls that other backends carry: those that a group forwards to NCCL, and
// with STRETTO_WATCH those of other backends' groups.
//
// A call only adds an entry to its rank's CallLog. Everything else happens on a thread of the
// watcher's own. That thread sets up a Stretto group of all ranks, which carries no calls: it shows
// deaths, and lets the ranks ask each other questions. The lowest rank that is still there is the
// judge. Four times a second it asks every rank how far it has come, compares their calls, and
// looks closer at calls that stand still. It tells the ranks what it finds, and they print that. If
// the judge falls silent, the next rank takes over.
//
// A failure of the watcher is printed, and ends the watching on that rank, but never the program.
class STRETTO_API Watcher {
 public:
  struct Options {
    int rank = 0;         // The global one.
    std::string name;     // What a message calls the watcher.
    bool aborts = false;  // A fatal report ends the process, with the status 1.
    // Other reports are printed only once this rank has announced a call.
    bool is_quiet_until_used = false;
    // Sets the group up. It must throw soon after `cancelled` has been set.
    std::function<std::shared_ptr<Communicator>(const std::atomic<bool>& cancelled)> join = {};
    // It is called every tick, on the watcher's thread, and may block.
    std::function<void()> on_tick = {};
    // It is called on that thread too, after the report has been printed.
    std::function<void(const Report&)> on_fatal_report = {};
  };

  explicit Watcher(Options options);
  // It leaves, and then closes the group.
  ~Watcher();
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;

  const std::shared_ptr<CallLog>& log() const;

  // Waits until the judge has looked at the calls so far, and this rank has acted on its reports.
  // It gives up after a few seconds.
  void await_verdict();

  // For a rank that will make no more calls: gives the judge a moment to look at its last ones, and
  // prints what that finds. It takes a few seconds at most, and any thread may call it repeatedly.
  void leave();

 private:
  class Worker;

  std::shared_ptr<Worker> worker_;
};

}  // namespace stretto::detail::watch
