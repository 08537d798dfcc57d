// Under mpirun: groups made one after another, and a rank that finalizes one call early.

#include <stretto/mpi.h>

#include <chrono>
#include <iostream>
#include <thread>
#include <vector>

int main(int count, char** arguments) {
  int level = 0;
  MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &level);
  std::vector<int> values(100'000, 1);
  for (int turn = 0; turn < 3; ++turn) {
    stretto::Group group = stretto::group_from_mpi(MPI_COMM_WORLD);
    std::this_thread::sleep_for(std::chrono::milliseconds(60) * group.rank());
    group.all_reduce(values, values);
    std::this_thread::sleep_for(std::chrono::milliseconds(60) * group.rank());
  }
  stretto::Group group = stretto::group_from_mpi(MPI_COMM_WORLD);
  std::string report = "sum " + std::to_string(values.back());
  try {
    if (group.rank() != 1) group.barrier();
  } catch (const stretto::Error& error) {
    report += std::string(", ") + error.what();
  }
  std::cout << report + '\n' << std::flush;
  MPI_Finalize();
}
