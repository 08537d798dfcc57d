#include "status/status_page.h"

#include <new>

namespace stretto::detail {
namespace {

StatusPage& make_page(ShmEndpoint& endpoint) {
  const Range range = endpoint.arena().allocate(sizeof(StatusPage), sizeof(StatusPage));
  endpoint.self()->header().status_page = range.offset;
  return *new (endpoint.self()->mapping().at(range.offset)) StatusPage;
}

}  // namespace

ProcessStatus::ProcessStatus(ShmEndpoint& endpoint)
    : endpoint_(endpoint), page_(make_page(endpoint)) {}

void ProcessStatus::set_last_error(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  page_.last_error.write({message});
  record_.note_error(message);
}

void ProcessStatus::publish_wait(WaitState state, std::string_view calls) {
  state.calls = blocked_calls_.write(calls);
  page_.wait_state.write(state);
}

void ProcessStatus::withdraw_wait() {
  page_.wait_state.write({});
  set_suspected_cycle("");
  wait_is_claimed_.store(false);
}

std::string ProcessStatus::suspected_cycle() {
  const std::scoped_lock lock(mutex_);
  return suspected_cycle_;
}

void ProcessStatus::set_suspected_cycle(const std::string& cycle) {
  const std::scoped_lock lock(mutex_);
  suspected_cycle_ = cycle;
}

}  // namespace stretto::detail
