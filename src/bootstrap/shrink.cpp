#include "bootstrap/shrink.h"

#include <optional>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "base/text.h"
#include "bootstrap/agreement.h"

namespace stretto::detail {
namespace {

// All ranks start a set-up together, so a long one has lost a rank to a cut link.
constexpr Duration kSetUpLimit = 2 * kSilenceLimit;
// A rank may finish a set-up, vote and die, which fails that set-up on slower ranks and yet leaves
// the members as they were. So only a second failure with the same members is raised.
constexpr int kSetUpsWithSameMembers = 2;

// The outcome of one set-up on this rank.
struct Attempt {
  // The others may have returned with the group that this rank drops, and must not wait for it.
  ~Attempt() {
    if (parts && parts->state) parts->state->close();
  }

  std::optional<GroupParts> parts = {};
  std::optional<Error> error = {};
};

Attempt try_to_set_up(const GroupParts& parent, const std::vector<int>& members,
                      Agreement& agreement) {
  try {
    return {.parts = bootstrap_successor(parent, members, kSetUpLimit)};
  } catch (const Error& error) {
    return {.error = error};
  } catch (...) {
    agreement.give_up_for_good();
    throw;
  }
}

Error why_it_failed(const Attempt& attempt, const GroupState& parent) {
  if (attempt.error) return *attempt.error;
  if (const auto failure = attempt.parts ? attempt.parts->state->peek_failure() : std::nullopt) {
    return failure->error();
  }
  return {ErrorKind::kSystem, parent.label() + ", shrink: another rank could not set the group up"};
}

}  // namespace

GroupParts bootstrap_successor(const GroupParts& parent, const std::vector<int>& members,
                               Duration limit) {
  GroupOptions options = parent.state->options();
  options.name = name_after_shrinking(options.name);
  return bootstrap_subgroup(parent, members, std::move(options), parent.spec.takes_cuda, limit);
}

GroupParts bootstrap_survivors(const GroupParts& parent) {
  GroupState& group = *parent.state;
  Agreement agreement(parent);
  Outcome outcome = agreement.decide(false);
  if (std::ssize(outcome.members) == group.size()) {
    group.throw_if_error();
    reject("shrink: ", group.label(), " has not failed, and none of its ranks has been lost");
  }
  for (int tries = 1;; ++tries) {
    const std::vector<int> members = std::move(outcome.members);
    Attempt attempt = try_to_set_up(parent, members, agreement);
    outcome = agreement.decide(attempt.parts.has_value());
    if (outcome.all_have_set_up && attempt.parts) return std::move(*attempt.parts);
    if (outcome.members != members) tries = 0;
    if (tries == kSetUpsWithSameMembers) throw why_it_failed(attempt, group);
  }
}

std::string name_after_shrinking(const std::string& name) {
  constexpr std::string_view kSuffix = ":shrunk";
  return name.ends_with(kSuffix) ? name : cat(name, kSuffix);
}

}  // namespace stretto::detail
