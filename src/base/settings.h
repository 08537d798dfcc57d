#pragma once

#include <optional>

#include "base/clock.h"

namespace stretto::detail {

// What the environment asks for. It is read whenever a group is made.
struct Settings {
  std::optional<Duration> timeout;  // STRETTO_TIMEOUT
  bool loose_dtypes = false;        // STRETTO_LOOSE_DTYPES

  static Settings read();
};

}  // namespace stretto::detail
