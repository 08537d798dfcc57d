#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

// How the ranks of a benchmark synchronise and share their times, through a mapped file, so that no
// contender is measured with its own barrier.
class Team {
 public:
  static constexpr std::size_t kSlotBytes = 1 << 16;

  // Also pins this rank to one of the allowed CPUs.
  Team(std::string folder, int size) : folder_(std::move(folder)), size_(size) {
    for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK"}) {
      if (const char* value = std::getenv(name)) rank_ = std::stoi(value);
    }
    const std::size_t bytes = (size + 2) * kSlotBytes;
    const int file = open((folder_ + "/team").c_str(), O_RDWR | O_CREAT, 0600);
    void* memory = file >= 0 && ftruncate(file, static_cast<off_t>(bytes)) == 0
                       ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                       : MAP_FAILED;
    if (memory == MAP_FAILED) throw std::runtime_error("cannot map a file in " + folder_);
    close(file);
    memory_ = static_cast<std::byte*>(memory);
    pin();
  }

  int rank() const { return rank_; }
  int size() const { return size_; }
  const std::string& folder() const { return folder_; }
  // kSlotBytes of zeros that all ranks share.
  std::byte* scratch() const { return memory_ + kSlotBytes; }

  void barrier() {
    auto& arrivals = *reinterpret_cast<std::atomic<std::uint64_t>*>(memory_);
    ++arrivals;
    expected_ += size_;
    while (arrivals.load() < expected_) sched_yield();
  }

  void all_gather(const void* in, void* out, std::size_t bytes) {
    if (bytes > kSlotBytes) throw std::runtime_error("too much to gather");
    std::memcpy(slot(rank_), in, bytes);
    barrier();
    for (int rank = 0; rank < size_; ++rank) {
      std::memcpy(static_cast<std::byte*>(out) + rank * bytes, slot(rank), bytes);
    }
    barrier();
  }

  double max(double value) {
    std::vector<double> values(size_);
    all_gather(&value, values.data(), sizeof value);
    return *std::max_element(values.begin(), values.end());
  }

 private:
  std::byte* slot(int rank) const { return memory_ + (rank + 2) * kSlotBytes; }

  void pin() const {
    cpu_set_t set;
    sched_getaffinity(0, sizeof set, &set);
    std::vector<int> cpus;
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
    }
    CPU_ZERO(&set);
    CPU_SET(cpus[rank_ % cpus.size()], &set);
    sched_setaffinity(0, sizeof set, &set);
  }

  std::string folder_;
  int size_;
  int rank_ = 0;
  std::byte* memory_ = nullptr;
  std::uint64_t expected_ = 0;
};

}  // namespace bench
