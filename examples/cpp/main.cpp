// Start one for each rank: example FOLDER RANK SIZE
#include <stretto/stretto.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: example FOLDER RANK SIZE");
  stretto::FileStore store(argv[1]);
  stretto::Group world(store, std::stoi(argv[2]), std::stoi(argv[3]));

  std::vector<float> values(1000, static_cast<float>(world.rank() + 1));
  world.all_reduce(values, values);

  const stretto::Stream::Scope scope(stretto::Stream("statistics"));
  const std::vector<int> own = {world.rank()};
  std::vector<int> everyone(world.size());
  const stretto::Work work = world.all_gather(own, everyone, stretto::async());
  work.wait();

  std::cout << "sum " << values[0] << ", last rank " << everyone.back() << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
