#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "pipeline/schedule.h"
#include "stretto/export.h"

// PyTorch's schedule files: a row for each rank, and a cell for each action.
namespace stretto::detail::pipeline {

// Reads a schedule from UTF-8 text: with or without transfers, in today's dialect or that of 2024,
// and with any of the separators and quotes that spreadsheets write. Throws kInvalidArgument,
// naming the rank and the cell.
STRETTO_API Schedule read_csv(std::string_view text);

enum class CsvFormat : std::uint8_t {
  kComputeOnly,
  kTransfers,  // PyTorch's "compute_comms" format, up to release 2.14.
  kWaits,      // That format from 2.15, which needs a wait for each send and reduction.
};

STRETTO_API std::string write_csv(const Schedule& schedule,
                                  CsvFormat format = CsvFormat::kComputeOnly);

}  // namespace stretto::detail::pipeline
