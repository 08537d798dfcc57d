#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/wire.h"

#include "status/status_page.h"
#include "watch/protocol.h"

namespace stretto::detail::watch {

// The judge's way to the ranks, itself included.
class Inquirer {
 public:
  Inquirer(ProcessStatus& status, const Job& job, std::uint64_t world)
      : status_(status), job_(job), world_(world) {}

  // Waits up to a second. A rank that has not answered by then is left out.
  template <class Answer, class Argument = bool>
  std::map<int, Answer> ask(const std::vector<int>& ranks, Question question,
                            const Argument& argument = {}) {
    const std::string bytes =
        wire::encode(QuestionHead{world_, job_.own_rank, question}) + wire::encode(argument);
    std::map<int, Answer> answers;
    std::map<int, PeerProcess> others;
    for (const int rank : ranks) others[rank] = job_.processes.at(rank);
    const bool asks_itself = others.erase(job_.own_rank) > 0;
    std::map<int, std::string> encoded = survey_.ask(others, Topic::kWatch, bytes, kClosingGrace);
    if (asks_itself) encoded[job_.own_rank] = status_.answer(question_on(Topic::kWatch, bytes));
    for (const auto& [rank, answer] : encoded) answers[rank] = wire::decode<Answer>(answer);
    return answers;
  }

 private:
  ProcessStatus& status_;
  const Job& job_;
  std::uint64_t world_;
  Survey survey_;
};

}  // namespace stretto::detail::watch
