// The small public handles: Stream and Work.
#include <algorithm>

#include "call/streams.h"
#include "sched/task.h"
#include "stretto/stream.h"
#include "stretto/work.h"

namespace stretto {

Stream::Stream(const std::string& name) : name_(detail::intern_stream(name)) {}

std::optional<Stream> Stream::current() {
  const detail::StreamId stream = detail::current_stream();
  return stream != nullptr ? std::optional(Stream(stream)) : std::nullopt;
}

Stream::Scope::Scope(const Stream& stream) : previous_(detail::set_current_stream(stream.name_)) {}

Stream::Scope::~Scope() { detail::set_current_stream(previous_); }

bool Work::done() const { return !task_ || task_->poll(); }

void Work::wait() const {
  if (task_) task_->wait();
}

void Work::wait_for(std::chrono::milliseconds limit) const {
  if (task_) task_->wait(limit.count() > 0 ? detail::limit_from(limit) : detail::Duration(0));
}

int Work::source() const { return task_ && task_->done() ? task_->source() : source_; }

}  // namespace stretto
