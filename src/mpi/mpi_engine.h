#pragma once

#include <mpi.h>

#include <memory>

#include "transport/net/engine.h"

namespace stretto::detail {

// All ranks of `communicator` call it. The engine works on a duplicate of it.
std::unique_ptr<NetEngine> make_mpi_engine(MPI_Comm communicator);

}  // namespace stretto::detail
