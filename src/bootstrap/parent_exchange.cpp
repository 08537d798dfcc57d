#include "bootstrap/parent_exchange.h"

#include <bit>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail {

ParentExchange::ParentExchange(Runtime& runtime, const GroupState& group, BlockAddress own,
                               const GroupState& parent, std::vector<int> parent_ranks,
                               Duration limit)
    : page_(runtime.status().page()),
      parent_(parent),
      parent_ranks_(std::move(parent_ranks)),
      key_(hash_of(group.name())),
      limit_(limit) {
  for (int rank = 0; rank < group.size(); ++rank) {
    const auto process = parent.process_of(parent_ranks_[rank]).on_host();
    key_ = mix64(key_ + group.global(rank) + (process ? process->header().id : 0));
  }
  std::uint32_t used = page_.bootstrap_entries_in_use.load();
  do {
    entry_ = std::countr_one(used);
    if (entry_ == std::ssize(page_.bootstrap_entries)) {
      reject("at most ", entry_, " groups can be set up at the same time");
    }
  } while (!page_.bootstrap_entries_in_use.compare_exchange_weak(used, used | 1U << entry_));
  page_.bootstrap_entries[entry_].write({key_ + group.rank(), own.nonce, own.offset});
}

ParentExchange::~ParentExchange() {
  page_.bootstrap_entries[entry_].write({});
  page_.bootstrap_entries_in_use &= ~(1U << entry_);
}

std::optional<BlockAddress> ParentExchange::find(const Process& process, int rank) const {
  for (const auto& published : StatusPage::of(process).bootstrap_entries) {
    const auto entry = published.read();
    if (entry && entry->key == key_ + rank) return BlockAddress{entry->nonce, entry->block};
  }
  return std::nullopt;
}

PeerState ParentExchange::state_of(int rank) {
  const bool has_left = parent_.state_of(parent_ranks_[rank]) == PeerState::kLeftGroup;
  return has_left ? PeerState::kLeftGroup : PeerState::kActive;
}

std::optional<Error> ParentExchange::reason_to_give_up() {
  if (Clock::now() - start_ > limit_) {
    return Error(ErrorKind::kTimeout, cat("the ranks have not all connected in ", seconds(limit_)));
  }
  if (!parent_.is_closed()) return std::nullopt;
  return Error(ErrorKind::kAborted, parent_.label() + " has been destroyed");
}

}  // namespace stretto::detail
