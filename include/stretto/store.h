#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "stretto/export.h"

namespace stretto {

/// The key-value store that ranks first meet through. Neither call may wait for another rank.
class STRETTO_API Store {
 public:
  virtual ~Store() = default;

  /// Replaces any earlier value.
  virtual void set(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

/// A store in a folder, which it creates if needed and which later runs may use again.
class STRETTO_API FileStore final : public Store {
 public:
  explicit FileStore(std::filesystem::path folder);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  std::filesystem::path folder_;
};

}  // namespace stretto
