// Makes 8-byte all-reduces on one rank, which has no wait to hide the record's cost in, and prints
// the nanoseconds for each: bench_recording FOLDER CALLS.

#include <chrono>
#include <iostream>
#include <vector>

#include "stretto/stretto.h"

int main(int count, char** arguments) try {
  if (count != 3) return 2;
  stretto::FileStore store(arguments[1]);
  stretto::Group group(store, 0, 1);
  const long calls = std::stol(arguments[2]);
  std::vector<float> data(2);
  const auto start = std::chrono::steady_clock::now();
  for (long call = 0; call < calls; ++call) group.all_reduce(data, data);
  const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
  std::cout << spent.count() / static_cast<double>(calls) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
