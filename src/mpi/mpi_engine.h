#pragma once

#include <mpi.h>

#include <memory>

#include "transport/net/two_sided.h"

namespace stretto::detail {

// All ranks of `communicator` call it. The engine works on a duplicate of it.
std::unique_ptr<TwoSided> make_mpi_engine(MPI_Comm communicator);

}  // namespace stretto::detail
