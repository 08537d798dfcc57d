#pragma once

#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "stretto/stretto.h"

namespace stretto::test {

class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

// Ranks as forked processes. Each reports what its body returns, or the message of what it throws,
// and then exits normally. Those that are still there at the end are killed.
class Processes {
 public:
  using Body = std::function<std::string(Store& store, int rank)>;

  Processes(int size, const Body& body);
  ~Processes();
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;

  void signal(int rank, int signal) const;
  // Waits until some rank has set this key.
  void await(const std::string& key);
  // Waits for the rank to end. Gives "signal N" if it did not report.
  std::string report(int rank);

  Store& store() { return store_; }

 private:
  ScratchFolder folder_;
  FileStore store_;
  std::vector<pid_t> pids_;
};

[[noreturn]] void sleep_for_ever();

// A value of STRETTO_PRETEND_HOSTS that gives each of these ranks a host of its own.
std::string a_host_each(int ranks);

// What the calling process has now.
int count_tcp_connections();
int count_threads();

}  // namespace stretto::test
