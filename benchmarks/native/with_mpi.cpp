// Any MPI. Its settings come from the environment.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include "library.h"

namespace bench {
namespace {

MPI_Datatype bfloat16() {
#ifdef MPIX_BFLOAT16
  return MPIX_BFLOAT16;
#else
  return MPI_DATATYPE_NULL;
#endif
}

class Mpi final : public Library {
 public:
  explicit Mpi(Team& team) : rank_(team.rank()) { MPI_Init(nullptr, nullptr); }
  ~Mpi() override { MPI_Finalize(); }

  bool supports(Op /*op*/, Type type) const override {
    return type == Type::kFloat32 || (type == Type::kBFloat16 && bfloat16() != MPI_DATATYPE_NULL);
  }

  void run(const Args& args) override {
    MPI_Datatype type = args.type == Type::kFloat32 ? MPI_FLOAT : bfloat16();
    MPI_Comm world = MPI_COMM_WORLD;
    const int count = static_cast<int>(args.count);
    switch (args.op) {
      case Op::kAllReduce:
        MPI_Allreduce(MPI_IN_PLACE, args.out, count, type, MPI_SUM, world);
        break;
      case Op::kAllGather:
        MPI_Allgather(args.in, count, type, args.out, count, type, world);
        break;
      case Op::kReduceScatter:
        MPI_Reduce_scatter_block(args.in, args.out, count, type, MPI_SUM, world);
        break;
      case Op::kAllToAll:
        MPI_Alltoall(args.in, count, type, args.out, count, type, world);
        break;
      case Op::kBroadcast:
        MPI_Bcast(args.in, count, type, args.root, world);
        break;
      case Op::kSendRecv:
        if (args.root == rank_) {
          MPI_Send(args.in, count, type, rank_ ^ 1, 0, world);
        } else {
          MPI_Recv(args.out, count, type, args.root, 0, world, MPI_STATUS_IGNORE);
        }
    }
  }

 private:
  int rank_;
};

}  // namespace

std::unique_ptr<Library> make_library(Team& team, const std::string& /*variant*/) {
  return std::make_unique<Mpi>(team);
}

}  // namespace bench
