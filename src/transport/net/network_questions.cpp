// The questions that processes ask each other through the network. See status/peer_process.h.

#include "status/status_page.h"
#include "transport/net/network.h"

namespace stretto::detail {

PendingAnswer Network::ask(int address, const std::string& question) {
  std::promise<std::string> promise;
  const std::shared_future<std::string> answer = promise.get_future();
  std::unique_lock lock(questions_mutex_);
  // A rank that is gone will never answer.
  std::erase_if(unanswered_,
                [&](const auto& entry) { return !connection_to(entry.first.first).is_open; });
  const std::uint64_t sequence = ++questions_;
  unanswered_[{address, sequence}] = std::move(promise);
  lock.unlock();
  if (connection_to(address).is_open && !engine_->stopped()) {
    send(address, {0, MatchKey::kQuestion, sequence}, {question.data(), question.size()});
  }
  return [answer]() -> std::optional<std::string> {
    if (answer.wait_for(Duration(0)) != std::future_status::ready) return std::nullopt;
    try {
      return answer.get();
    } catch (const std::future_error&) {
      return "";  // The question has been dropped.
    }
  };
}

void Network::on_question(const NetMessage& question) {
  const std::string answer = status_ != nullptr ? status_->answer(question.buffer.text()) : "";
  send(question.from, {0, MatchKey::kAnswer, question.key.sequence},
       {answer.data(), answer.size()});
}

void Network::on_answer(const NetMessage& answer) {
  const std::scoped_lock lock(questions_mutex_);
  if (auto waiting = unanswered_.extract({answer.from, answer.key.sequence})) {
    waiting.mapped().set_value(std::string(answer.buffer.text()));
  }
}

}  // namespace stretto::detail
