#include <algorithm>
#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "base/clock.h"
#include "base/errors.h"
#include "base/numbers.h"
#include "base/stopwatch.h"
#include "comm/group_access.h"
#include "comm/process.h"
#include "mpi/mpi_engine.h"
#include "stretto/mpi.h"

namespace stretto {
namespace {

// Messages use the ranks of MPI_COMM_WORLD, as mpirun does.
std::vector<int> world_ranks_of(MPI_Comm communicator, int size) {
  MPI_Group own = MPI_GROUP_NULL;
  MPI_Group world = MPI_GROUP_NULL;
  MPI_Comm_group(communicator, &own);
  MPI_Comm_group(MPI_COMM_WORLD, &world);
  const std::vector<int> ranks = detail::iota(size);
  std::vector<int> world_ranks(size);
  MPI_Group_translate_ranks(own, size, ranks.data(), world, world_ranks.data());
  MPI_Group_free(&own);
  MPI_Group_free(&world);
  return std::ranges::count(world_ranks, MPI_UNDEFINED) > 0 ? ranks : world_ranks;
}

// Gathers `own` from all ranks, where it must have the same length.
template <class Value>
std::vector<Value> all_gather_within(detail::Duration limit, MPI_Comm communicator, int size,
                                     const std::vector<Value>& own) {
  struct Transfer {
    std::vector<Value> in;
    std::vector<Value> out;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  auto transfer = std::make_unique<Transfer>(Transfer{own, std::vector<Value>(own.size() * size)});
  const int bytes = static_cast<int>(own.size() * sizeof(Value));
  MPI_Iallgather(transfer->in.data(), bytes, MPI_BYTE, transfer->out.data(), bytes, MPI_BYTE,
                 communicator, &transfer->request);
  for (detail::Stopwatch waited; waited.elapsed() < limit;) {
    int done = 0;
    MPI_Test(&transfer->request, &done, MPI_STATUS_IGNORE);
    if (done != 0) return std::move(transfer->out);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  std::ignore = transfer.release();  // MPI cannot cancel a collective, so it keeps the buffers.
  throw Error(ErrorKind::kTimeout, "group_from_mpi: timed out waiting for all ranks to call it");
}

std::vector<std::string> all_gather(detail::Duration limit, MPI_Comm communicator, int size,
                                    const std::string& own) {
  const auto lengths = all_gather_within(limit, communicator, size, std::vector{own.size()});
  std::vector<char> padded(own.begin(), own.end());
  padded.resize(std::ranges::max(lengths) + 1);
  const std::vector<char> all = all_gather_within(limit, communicator, size, padded);
  std::vector<std::string> values;
  values.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    values.emplace_back(&all[rank * padded.size()], lengths[rank]);
  }
  return values;
}

// MPI_Finalize starts by deleting the attributes of MPI_COMM_SELF.
void watch_for_finalize() {
  const auto on_delete = [](MPI_Comm, int, void*, void*) {
    detail::announce_mpi_finalize();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  MPI_Comm_free_keyval(&key);
}

}  // namespace

Group group_from_mpi(MPI_Comm communicator, const GroupOptions& options) {
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  if (is_finalized != 0) detail::reject("group_from_mpi: MPI_Finalize has been called");
  int level = 0;
  MPI_Initialized(&level);
  if (level != 0) MPI_Query_thread(&level);
  if (level != MPI_THREAD_MULTIPLE) {
    detail::reject("group_from_mpi: call MPI_Init_thread with MPI_THREAD_MULTIPLE first");
  }
  if (communicator == MPI_COMM_NULL) {
    detail::reject("group_from_mpi: the communicator is MPI_COMM_NULL");
  }
  int is_inter = 0;
  MPI_Comm_test_inter(communicator, &is_inter);
  if (is_inter != 0) {
    detail::reject("group_from_mpi: an intercommunicator is not a group; use MPI_Intercomm_merge");
  }
  static std::once_flag watching;
  std::call_once(watching, watch_for_finalize);
  detail::GroupSpec spec = {.options = options, .prefers_ucx = false};
  MPI_Comm_rank(communicator, &spec.rank);
  MPI_Comm_size(communicator, &spec.size);
  spec.global_ranks = world_ranks_of(communicator, spec.size);
  const detail::AllGather exchange = [&](const std::string& own) {
    return all_gather(detail::limit_from(options.timeout), communicator, spec.size, own);
  };
  const detail::Connect connect = [&](const std::string& /*key*/, const detail::AllGather&) {
    return detail::make_mpi_engine(communicator);
  };
  return detail::GroupAccess::wrap(detail::Communicator::join(spec, exchange, connect));
}

}  // namespace stretto
