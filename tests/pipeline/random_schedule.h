#pragma once

#include <algorithm>
#include <random>
#include <vector>

#include "pipeline/schedule.h"

namespace stretto::test {

// Valid by construction: any placement, any order that the dependencies allow, and a mix of whole
// and split backwards.
inline std::vector<detail::pipeline::Row> random_rows(std::mt19937& random, int ranks) {
  using enum detail::pipeline::Kind;
  const int stages = ranks + static_cast<int>(random() % 4);
  const int microbatches = 1 + static_cast<int>(random() % 6);
  std::vector<int> homes(stages);
  for (int s = 0; s < stages; ++s) homes[s] = s < ranks ? s : static_cast<int>(random() % ranks);
  std::ranges::shuffle(homes, random);
  std::vector<detail::pipeline::Row> rows(ranks);
  std::vector<detail::pipeline::Action> ready(microbatches);
  for (int m = 0; m < microbatches; ++m) ready[m].microbatch = m;
  while (!ready.empty()) {
    std::swap(ready[random() % ready.size()], ready.back());
    auto action = ready.back();
    ready.pop_back();
    if (action.kind == kInput && random() % 2 == 0) action.kind = kBackward;
    rows[homes[action.stage]].push_back(action);
    const auto then = [&](int stage, detail::pipeline::Kind kind) {
      if (stage >= 0) ready.push_back({stage, kind, action.microbatch});
    };
    if (action.kind == kForward && action.stage + 1 < stages) then(action.stage + 1, kForward);
    if (action.kind == kForward && action.stage + 1 == stages) then(action.stage, kInput);
    if (action.kind == kInput) then(action.stage, kWeight);
    if (action.kind == kInput || action.kind == kBackward) then(action.stage - 1, kInput);
  }
  return rows;
}

}  // namespace stretto::test
