#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <tuple>

#include "transport/net/two_sided.h"

namespace stretto::test {

// Connections between ranks that are threads, with Gloo's rules: a send waits for its receive, and
// one that is too long for it ends the process.
class Wires {
 public:
  std::unique_ptr<detail::TwoSided> connect(const std::string& key, int rank);

  // Nothing more passes between these two ranks, and nobody is told.
  void cut(int a, int b);
  // The rank's connections are lost, as when it is killed.
  void drop(int rank);

 private:
  class End;

  struct Posted {
    std::span<std::byte> bytes;
    detail::TwoSided::Done done;
  };

  struct Wire {
    std::deque<Posted> sends;
    std::deque<Posted> receives;
  };

  using Name = std::pair<std::string, int>;  // The key, and a rank.

  void settle();

  std::mutex mutex_;
  std::condition_variable changed_;
  // By key, sender, receiver and tag.
  std::map<std::tuple<std::string, int, int, detail::TwoSided::Tag>, Wire> wires_;
  std::map<Name, std::deque<std::function<void()>>> reports_;
  std::set<Name> closed_;
  std::set<int> dropped_;
  std::set<std::pair<int, int>> cut_;
  std::set<std::pair<int, int>> disconnected_;  // The first has given the second up.
};

}  // namespace stretto::test
