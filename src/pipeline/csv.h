#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "pipeline/schedule.h"

// PyTorch's schedule files: a row for each rank, and a cell for each action.
namespace stretto::detail::pipeline {

inline constexpr std::size_t kMaxCsvBytes = std::size_t{128} << 20;

// Takes both forms, the dialect of 2024, and whatever a spreadsheet makes of them. Throws
// kInvalidArgument with the rank and the cell.
STRETTO_API Schedule read_csv(std::string_view bytes);

enum class CsvFormat : std::uint8_t {
  kComputeOnly,
  kTransfers,  // PyTorch's "compute_comms", up to 2.14.
  kWaits,      // The same from 2.15, which demands a wait for each send and reduction.
};

STRETTO_API std::string write_csv(const Schedule& schedule,
                                  CsvFormat format = CsvFormat::kComputeOnly);

}  // namespace stretto::detail::pipeline
