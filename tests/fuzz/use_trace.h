#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "trace/doctor.h"
#include "trace/export.h"
#include "trace/loader.h"
#include "trace/replay.h"

namespace stretto::test {

// Loads the files as those of ranks 0, 1 and so on, and does all that the commands do with them.
inline void use_as_trace(const std::vector<std::string>& files) {
  namespace tr = detail::trace;
  tr::Loader loader(false);
  for (std::size_t rank = 0; rank < files.size(); ++rank) {
    const std::string& file = files[rank];
    const auto read = [&](std::uint64_t offset, std::span<char> into) {
      return file.copy(into.data(), into.size(), std::min<std::size_t>(offset, file.size()));
    };
    loader.add({"rank" + std::to_string(rank), read});
  }
  try {
    const tr::Trace& trace = loader.trace();
    loader.summary();
    const tr::Diagnosis diagnosis = diagnose(trace);
    diagnosis_json(diagnosis);
    to_perfetto(trace);
    to_timeline(trace, diagnosis.suspects);
    to_tables(trace);
    to_chakra(trace, trace.ranks.begin()->first);
    to_param(trace, trace.ranks.begin()->first);
    plan_replay(trace);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is right.
  }
}

}  // namespace stretto::test
