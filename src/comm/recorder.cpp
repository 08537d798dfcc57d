#include "comm/recorder.h"

#include <string>
#include <utility>

namespace stretto::detail {
namespace {

// Each Call of a call sequence is an entry of its own; the first is made when the call sequence is
// issued.
class RecordedCalls final : public CallSequence {
 public:
  RecordedCalls(std::unique_ptr<CallSequence> inner, const ChannelLogger& logger)
      : inner_(std::move(inner)), logger_(logger), label_(thread_annotation->label) {
    site = inner_->site;
    if (const Call* call = inner_->first()) {
      call->site = site;
      entry = logger.issue(*call, *thread_annotation, false, 0);
    }
    running_ = entry;
  }

  const Call* next() override {
    const Call* call = inner_->next_with_site();
    if (call == nullptr) return nullptr;
    if (parts_ > 0) {
      logger_.record->add(record::Kind::kEnd, running_);
      running_ = logger_.issue(*call, {label_}, false, parts_);
    }
    ++parts_;
    call_ = *call;
    call_.entry = running_;
    call_.queued = true;
    return &call_;
  }

  std::span<const Call> upcoming() const override { return inner_->upcoming(); }
  bool only_lists_calls() const override { return inner_->only_lists_calls(); }

  void ended(const std::optional<Error>& error, int source) override {
    if (running_ == 0) return;
    logger_.record->add(record::Kind::kEnd, std::exchange(running_, 0), source,
                        error ? std::optional(error->kind()) : std::nullopt);
  }

 private:
  std::unique_ptr<CallSequence> inner_;
  ChannelLogger logger_;
  std::string label_;
  Call call_;
  std::uint64_t running_ = 0;
  std::uint32_t parts_ = 0;
};

}  // namespace

std::shared_ptr<Task> Recorder::record_asynchronous(std::unique_ptr<CallSequence> calls,
                                                    const Submit& submit) {
  const ChannelLogger* logger = current_logger();
  if (logger == nullptr) return submit(std::move(calls));
  calls = std::make_unique<RecordedCalls>(std::move(calls), *logger);
  const std::uint64_t entry = calls->entry;
  try {
    return submit(std::move(calls));
  } catch (const Error& error) {
    record_.add(record::Kind::kEnd, entry, -1, error.kind());
    throw;
  }
}

const ChannelLogger* Recorder::current_logger() {
  if (thread_annotation->hidden) return nullptr;
  const StreamId stream = thread_stream;
  const ChannelLogger* known = without_stream_.load(std::memory_order_acquire);
  if (stream == nullptr && known != nullptr) return known;
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = loggers_.try_emplace(stream);
  std::optional<ChannelLogger>& logger = entry->second;
  if (is_new) {
    const auto channel = record_.name_channel(group_.id(), group_.global_ranks(), group_.rank(),
                                              group_.name(), name_of(stream));
    if (channel) logger = {&record_, *channel, group_.global_ranks().size()};
  }
  known = logger ? &*logger : nullptr;
  if (stream == nullptr) without_stream_.store(known, std::memory_order_release);
  return known;
}

}  // namespace stretto::detail
