// Under mpirun. With no argument, it makes groups one after another, and one rank finalizes a call
// early. An argument names a failure that the last rank brings about, and each rank prints its
// error.

#include <stretto/mpi.h>

#include <chrono>
#include <iostream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace {

void make_groups_in_turn() {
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

std::string name_of(stretto::ErrorKind kind) {
  if (kind == stretto::ErrorKind::kMismatch) return "mismatch";
  if (kind == stretto::ErrorKind::kRankLost) return "rank lost";
  if (kind == stretto::ErrorKind::kTimeout) return "timeout";
  if (kind == stretto::ErrorKind::kAborted) return "aborted";
  if (kind == stretto::ErrorKind::kInvalidArgument) return "invalid argument";
  return "another kind";
}

void print_error(int rank, const stretto::Error& error) {
  const std::string cause = name_of(error.kind()) + ": " + error.what();
  std::cout << "rank " + std::to_string(rank) + ": " + cause + '\n' << std::flush;
}

// In the scenarios "timeout" and "finalize", the last rank just makes no call.
void play(const std::string& scenario, std::optional<stretto::Group>& group, bool is_last) {
  if (!group) return;
  if (scenario == "mismatch") {
    std::vector<int> values(is_last ? 3 : 4, 1);
    group->all_reduce(values, values);
  } else if (!is_last) {
    group->barrier();
  } else if (scenario == "abort") {
    group->abort();
    group->barrier();
  } else if (scenario == "destroy") {
    group.reset();
  }
}

void set_up_without_the_last_rank() {
  // The unfinished collective stays on this communicator.
  MPI_Comm communicator = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &communicator);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  try {
    if (rank != size - 1)
      stretto::group_from_mpi(communicator, {.timeout = std::chrono::seconds(1)});
  } catch (const stretto::Error& error) {
    print_error(rank, error);
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
}

void give_unusable_communicators() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  const auto try_with = [rank](MPI_Comm communicator) {
    try {
      stretto::group_from_mpi(communicator);
    } catch (const stretto::Error& error) {
      print_error(rank, error);
    }
  };
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm between_halves = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &between_halves);
  try_with(between_halves);
  MPI_Finalize();
  try_with(MPI_COMM_WORLD);
}

void report_a_failure(const std::string& scenario) {
  stretto::GroupOptions options;
  if (scenario == "timeout") options.timeout = std::chrono::seconds(2);
  // The ranks start the set-up together, since the timeout holds for that too.
  MPI_Barrier(MPI_COMM_WORLD);
  std::optional<stretto::Group> group = stretto::group_from_mpi(MPI_COMM_WORLD, options);
  const int rank = group->rank();
  const bool is_last = rank == group->size() - 1;
  MPI_Barrier(MPI_COMM_WORLD);
  try {
    play(scenario, group, is_last);
  } catch (const stretto::Error& error) {
    print_error(rank, error);
  }
  // The last rank stays, so that the others do not learn of the failure from its exit.
  if (scenario != "finalize") MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
}

}  // namespace

int main(int count, char** arguments) {
  int level = 0;
  MPI_Init_thread(&count, &arguments, MPI_THREAD_MULTIPLE, &level);
  if (count == 1) {
    make_groups_in_turn();
  } else if (std::string(arguments[1]) == "absent from set-up") {
    set_up_without_the_last_rank();
  } else if (std::string(arguments[1]) == "unusable") {
    give_unusable_communicators();
  } else {
    report_a_failure(arguments[1]);
  }
}
