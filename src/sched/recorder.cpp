#include "sched/recorder.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/errors.h"
#include "record/annotation.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

constexpr Annotation kNoAnnotation;
[[gnu::tls_model("initial-exec")]] constinit thread_local const Annotation* thread_annotation =
    &kNoAnnotation;

// One channel's way into the record.
struct ChannelLogger {
  [[gnu::always_inline]] std::uint64_t issue(const Call& call, const Annotation& annotation,
                                             bool blocking, std::uint32_t part) const {
    const Op op = call.signature.op;
    const record::Issue issue = {.time = 0,
                                 .signature = call.signature,
                                 .in = call.in.count * (input_is_per_peer(op) ? size : 1),
                                 .out = call.out.count * (output_is_per_peer(op) ? size : 1),
                                 .tag = call.tag,
                                 .channel = channel,
                                 .lengths = {},
                                 .label_bytes = 0,
                                 .blocking = static_cast<std::uint8_t>(blocking),
                                 .unused = 0,
                                 .part = part};
    const bool plain = call.in.segments == nullptr && call.out.segments == nullptr &&
                       annotation.label.empty() && annotation.in_shape.size() < 2 &&
                       annotation.out_shape.size() < 2;
    return plain ? record->issue(issue) : issue_with_lists(issue, call, annotation);
  }

  [[gnu::noinline]] std::uint64_t issue_with_lists(record::Issue issue, const Call& call,
                                                   const Annotation& annotation) const {
    thread_local std::vector<std::uint64_t> more;
    more.clear();
    const auto add_splits = [&](const BufferList& side, std::uint64_t& total) -> std::size_t {
      const std::span segments(side.segments, side.segments != nullptr ? size : 0);
      if (std::ranges::count(segments, side.count, &Segment::count) == std::ssize(segments))
        return 0;
      total = 0;
      for (const Segment& segment : segments) total += more.emplace_back(segment.count);
      return segments.size();
    };
    const auto add_shape = [&](std::span<const std::int64_t> shape) -> std::size_t {
      if (shape.size() < 2) return 0;
      more.insert(more.end(), shape.begin(), shape.end());
      return shape.size();
    };
    const std::array lengths = {add_splits(call.in, issue.in), add_splits(call.out, issue.out),
                                add_shape(annotation.in_shape), add_shape(annotation.out_shape)};
    std::ranges::copy(lengths, issue.lengths.begin());
    const std::string_view label = annotation.label.substr(0, UINT8_MAX);
    const std::size_t numbers = more.size();
    more.resize(numbers + divide_up(label.size(), sizeof(std::uint64_t)));
    issue.label_bytes = label.copy(reinterpret_cast<char*>(more.data() + numbers), label.size());
    return record->issue(issue, more);
  }

  Record* record;
  std::uint32_t channel;
  std::size_t size;
};

// Each Call of a call sequence is an entry of its own; the first is made when the call sequence is
// issued.
class RecordedCalls final : public CallSequence {
 public:
  RecordedCalls(std::unique_ptr<CallSequence> inner, const ChannelLogger& logger)
      : inner_(std::move(inner)), logger_(logger), label_(thread_annotation->label) {
    if (const Call* call = inner_->first())
      entry = logger.issue(*call, *thread_annotation, false, 0);
    running_ = entry;
  }

  const Call* next() override {
    const Call* call = inner_->next();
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

  void ended(const std::optional<Error>& error, int source) override {
    if (running_ == 0 || (!error && inner_->takes_over_end(running_))) return;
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

class Recorder final : public Communicator {
 public:
  Recorder(std::shared_ptr<Communicator> inner, Setup setup)
      : Communicator(inner->rank(), inner->size()),
        inner_(std::move(inner)),
        runtime_(*setup.runtime),
        name_(std::move(setup.options.name)),
        global_ranks_(std::move(setup.global_ranks)) {}

  int run(const Call& call) override {
    validate(call, size());
    const ChannelLogger* logger = current_logger();
    if (logger == nullptr) return inner_->run(call);
    call.entry = logger->issue(call, *thread_annotation, true, 0);
    try {
      const int source = inner_->run(call);
      logger->record->add(record::Kind::kEnd, call.entry, source);
      return source;
    } catch (const std::exception&) {
      const ErrorKind kind = as_error(std::current_exception()).kind();
      logger->record->add(record::Kind::kEnd, call.entry, -1, kind);
      throw;
    }
  }

  std::shared_ptr<Task> submit(TaskKind kind,
                               std::unique_ptr<CallSequence> call_sequence) override {
    const ChannelLogger* logger = current_logger();
    if (logger == nullptr) return inner_->submit(kind, std::move(call_sequence));
    call_sequence = std::make_unique<RecordedCalls>(std::move(call_sequence), *logger);
    const std::uint64_t entry = call_sequence->entry;
    try {
      return inner_->submit(kind, std::move(call_sequence));
    } catch (const Error& error) {
      logger->record->add(record::Kind::kEnd, entry, -1, error.kind());
      throw;
    }
  }

  void rename(const std::string& name) override {
    inner_->rename(name);
    name_ = name;
  }

  void abort() override { inner_->abort(); }
  void fail(ErrorKind kind, const std::string& cause) override { inner_->fail(kind, cause); }
  void flush() override { inner_->flush(); }
  void close(Duration grace) override { inner_->close(grace); }
  std::optional<Error> failure() override { return inner_->failure(); }
  Duration timeout() const override { return inner_->timeout(); }
  void set_timeout(Duration timeout) override { inner_->set_timeout(timeout); }
  Setup subgroup(const std::vector<int>& ranks) const override { return inner_->subgroup(ranks); }
  std::uint64_t id() const override { return inner_->id(); }
  bool recorded() const override { return true; }

 private:
  const ChannelLogger* current_logger() {
    runtime_.check_not_forked();
    if (thread_annotation->hidden) return nullptr;
    const StreamId stream = thread_stream;
    const ChannelLogger* known = without_stream_.load(std::memory_order_acquire);
    if (stream == nullptr && known != nullptr) return known;
    const std::scoped_lock lock(mutex_);
    const auto [place, is_new] = loggers_.try_emplace(stream);
    std::optional<ChannelLogger>& logger = place->second;
    Record& record = runtime_.record();
    if (const auto channel = is_new ? record.name_channel(id(), global_ranks_, rank(), name_,
                                                          stream != nullptr ? *stream : "")
                                    : std::nullopt) {
      logger = {&record, *channel, global_ranks_.size()};
    }
    known = logger ? &*logger : nullptr;
    if (stream == nullptr) without_stream_.store(known, std::memory_order_release);
    return known;
  }

  std::shared_ptr<Communicator> inner_;
  Runtime& runtime_;
  std::string name_;
  std::vector<int> global_ranks_;
  std::atomic<const ChannelLogger*> without_stream_ = nullptr;
  std::mutex mutex_;
  std::map<StreamId, std::optional<ChannelLogger>> loggers_;
};

}  // namespace

Annotated::Annotated(const Annotation& annotation)
    : annotation_(annotation), outer_(std::exchange(thread_annotation, &annotation_)) {
  if (annotation.label.empty())
    annotation_.label = outer_->label.empty() ? annotation.fallback_label : outer_->label;
  if (annotation.in_shape.empty()) annotation_.in_shape = outer_->in_shape;
  if (annotation.out_shape.empty()) annotation_.out_shape = outer_->out_shape;
}

Annotated::~Annotated() { thread_annotation = outer_; }

std::shared_ptr<Communicator> with_recorder(std::shared_ptr<Communicator> inner) {
  Setup setup = inner->whole();
  const int rank = setup.global_ranks[inner->rank()];
  if (!setup.runtime->record().keep(Settings::read(), inner->id(), rank)) return inner;
  return std::make_shared<Recorder>(std::move(inner), std::move(setup));
}

}  // namespace stretto::detail
