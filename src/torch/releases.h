#pragma once

// What differs between the releases of PyTorch that the adapter compiles against.

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace stretto::adapter {

// PyTorch 2.11 has no types of their own for the two coalesced calls below, and reports COALESCED.
template <class OpType = c10d::OpType>
constexpr OpType coalesced_all_gather_type() {
  if constexpr (requires { OpType::ALLGATHER_INTO_TENSOR_COALESCED; }) {
    return OpType::ALLGATHER_INTO_TENSOR_COALESCED;
  } else {
    return OpType::COALESCED;
  }
}

template <class OpType = c10d::OpType>
constexpr OpType coalesced_reduce_scatter_type() {
  if constexpr (requires { OpType::REDUCE_SCATTER_TENSOR_COALESCED; }) {
    return OpType::REDUCE_SCATTER_TENSOR_COALESCED;
  } else {
    return OpType::COALESCED;
  }
}

}  // namespace stretto::adapter
