// Sums a vector over the ranks that mpirun started, on one host or several.

#include <stretto/mpi.h>

#include <algorithm>
#include <iostream>
#include <vector>

int main(int count, char** arguments) try {
  int level = 0;
  MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &level);
  stretto::Group group = stretto::group_from_mpi(MPI_COMM_WORLD);
  std::vector<float> values(1'000'000, static_cast<float>(group.rank() + 1));
  group.all_reduce(values, values);
  const auto [least, most] = std::ranges::minmax(values);
  std::cout << "rank " << group.rank() << " has " << least << " to " << most
            << std::endl;  // NOLINT(performance-avoid-endl)
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
