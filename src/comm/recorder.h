#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/errors.h"
#include "group/group_state.h"
#include "record/channel_logger.h"
#include "sched/task.h"

namespace stretto::detail {

// Under STRETTO_TRACE, adds the details and times of a group's calls to the record's file.
class Recorder {
 public:
  Recorder(Record& record, const GroupState& group) : record_(record), group_(group) {}

  // `run` makes the call, and returns the sender of a receive.
  template <class Run>
  int record_blocking(const Call& call, Run run) {
    const ChannelLogger* logger = current_logger();
    if (logger == nullptr) return run();
    call.entry = logger->issue(call, *thread_annotation, true, 0);
    try {
      const int source = run();
      record_.add(record::Kind::kEnd, call.entry, source);
      return source;
    } catch (const std::exception&) {
      record_.add(record::Kind::kEnd, call.entry, -1, as_error(std::current_exception()).kind());
      throw;
    }
  }

  // `submit` is given a sequence that makes the same calls, and records each of them.
  using Submit = std::function<std::shared_ptr<Task>(std::unique_ptr<CallSequence>)>;
  std::shared_ptr<Task> record_asynchronous(std::unique_ptr<CallSequence> calls,
                                            const Submit& submit);

 private:
  // The logger of the calling thread's stream, or null if its calls are not to be recorded.
  const ChannelLogger* current_logger();

  Record& record_;
  const GroupState& group_;
  std::atomic<const ChannelLogger*> without_stream_ = nullptr;
  std::mutex mutex_;
  std::map<StreamId, std::optional<ChannelLogger>> loggers_;
};

}  // namespace stretto::detail
