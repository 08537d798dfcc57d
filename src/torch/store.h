#pragma once

#include <optional>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "stretto/store.h"

namespace stretto::adapter {

// Gloo never calls `check`, so a store that is written in Python may lack it. There, a counter
// beside each key tells whether that has been set.
class TorchStore : public Store {
 public:
  explicit TorchStore(c10d::Store& store) : store_(store) {}

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  bool can_check();

  c10d::Store& store_;
  std::optional<bool> can_check_;
};

}  // namespace stretto::adapter
