#include "hosts/net_matcher.h"

namespace stretto::detail {

bool NetMatcher::grant(PostedRecv& wish, const Network::Message& message) {
  const bool wanted = (wish.peer == kAnySource || wish.peer == message.from) &&
                      wish.tag == message.buffer.head<Announcement>().tag;
  if (!wanted || (wish.local != nullptr && !wish.local->withdraw())) return false;
  wish.match = message;
  return true;
}

void NetMatcher::add(PostedRecv& wish) {
  const std::scoped_lock lock(mutex_);
  const auto message =
      std::ranges::find_if(early_, [&](const auto& early) { return grant(wish, early); });
  message != early_.end() ? void(early_.erase(message)) : wishes_.push_back(&wish);
}

void NetMatcher::remove(PostedRecv& wish) {
  const std::scoped_lock lock(mutex_);
  wishes_.remove(&wish);
}

bool NetMatcher::is_matched(const PostedRecv& wish) {
  const std::scoped_lock lock(mutex_);
  for (Network::Message& message : group_.take_mail()) {
    const auto granted =
        std::ranges::find_if(wishes_, [&](PostedRecv* other) { return grant(*other, message); });
    granted != wishes_.end() ? void(wishes_.erase(granted)) : early_.push_back(std::move(message));
  }
  return wish.match.has_value();
}

}  // namespace stretto::detail
