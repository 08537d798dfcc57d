#pragma once

#include <mpi.h>

#include "stretto/stretto.h"

namespace stretto {

/// The group of a communicator's ranks, which may be on several hosts. All of them call it. MPI
/// must have been initialised with MPI_THREAD_MULTIPLE. Link stretto::mpi, and your MPI.
STRETTO_API Group group_from_mpi(MPI_Comm communicator, const GroupOptions& options = {});

}  // namespace stretto
