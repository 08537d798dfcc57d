#include "torch/store.h"

#include <stdexcept>
#include <string_view>

namespace stretto::adapter {
namespace {

std::string counter_of(const std::string& key) { return key + "/times set"; }

}  // namespace

void TorchStore::set(const std::string& key, const std::string& value) {
  store_.set(key, value);
  if (!can_check()) store_.add(counter_of(key), 1);
}

std::optional<std::string> TorchStore::get(const std::string& key) {
  const bool is_set = can_check() ? store_.check({key}) : store_.add(counter_of(key), 0) > 0;
  return is_set ? std::optional(store_.get_to_str(key)) : std::nullopt;
}

bool TorchStore::can_check() {
  if (can_check_) return *can_check_;
  try {
    store_.check({"stretto"});
    return can_check_.emplace(true);
  } catch (const std::runtime_error& error) {
    if (std::string_view(error.what()).find("pure virtual") == std::string_view::npos) throw;
    return can_check_.emplace(false);
  }
}

}  // namespace stretto::adapter
