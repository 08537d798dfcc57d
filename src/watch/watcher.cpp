#include "watch/watcher.h"

#include <condition_variable>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "base/errors.h"
#include "base/stopwatch.h"
#include "base/system.h"
#include "comm/process.h"
#include "sched/runtime.h"
#include "sched/thread_check.h"
#include "watch/judge.h"

namespace stretto::detail::watch {
namespace {

constexpr Duration kRoundInterval = std::chrono::milliseconds(250);
// A rank takes over from a judge that has been silent for this long, and for a little longer for
// each rank that is ahead of it in line.
constexpr Duration kJudgeSilence = std::chrono::milliseconds(2500);
constexpr Duration kSilencePerRank = std::chrono::milliseconds(250);
// A call that has been inside its backend for this long is not about to be refused.
constexpr Duration kTimeToRefuse = std::chrono::seconds(1);
constexpr Duration kThreadsExaminedFor = std::chrono::seconds(2);

// How long a leaving rank waits for the set-up, and then for the judge.
constexpr Duration kSetUpGrace = std::chrono::seconds(5);
constexpr Duration kJudgeGrace = std::chrono::seconds(2);
// A failed call may be the first sign of a death, of which the judge needs a moment to hear.
constexpr Duration kTimeToExplainFailure = std::chrono::milliseconds(300);

}  // namespace

class Watcher::Worker : public std::enable_shared_from_this<Worker> {
 public:
  explicit Worker(Options options) : options_(std::move(options)) {}

  const std::shared_ptr<CallLog>& log() const { return log_; }

  void start() {
    start_thread("stretto-watch", [self = shared_from_this()] { self->run(); }).detach();
  }

  // It waits for three of the judge's rounds. The first may have begun too early to see the calls,
  // and the reports of the second are known to have come only when the third begins.
  void await_verdict() {
    std::unique_lock lock(mutex_);
    const std::uint64_t enough = rounds_ + 3;
    changed_.wait_for(lock, 2 * kJudgeGrace,
                      [&] { return has_ended_ || (rounds_ >= enough && reports_.empty()); });
  }

  void leave() {
    if (fork_.in_child()) return;
    log_->settle_announced({});
    is_leaving_.store(true);
    std::unique_lock lock(mutex_);
    changed_.notify_all();
    changed_.wait_for(lock, kSetUpGrace, [&] { return world_ || has_ended_; });
    is_cancelled_.store(true);
    changed_.wait_for(lock, 2 * kJudgeGrace, [&] { return has_ended_; });
    log_->close();
  }

  // If the thread has not ended, it is stuck, and keeps the group.
  void close() {
    if (fork_.in_child()) return;
    std::unique_lock lock(mutex_);
    const auto world = has_ended_ ? std::move(world_) : nullptr;
    lock.unlock();
    if (world) runtime_.status().set_answerer(Topic::kWatch, nullptr, world->id());
  }

 private:
  void run() {
    try {
      set_up();
      watch();
    } catch (...) {
      const bool was_cancelled = !world_ && is_cancelled_.load();
      log_->give_up(was_cancelled
                        ? "the other ranks had not joined in by the end. It must be set on all."
                        : as_error(std::current_exception()).what());
      log_->start_recording(false, 0);
    }
    options_.join = nullptr;
    options_.on_tick = nullptr;
    options_.on_fatal_report = nullptr;
    const std::scoped_lock lock(mutex_);
    has_ended_ = true;
    changed_.notify_all();
  }

  void set_up() {
    // The function holds the store, which must not outlive the program's use of it.
    auto world = std::exchange(options_.join, nullptr)(is_cancelled_);
    log_->start_recording(world->recorded(), world->id());
    runtime_.status().set_answerer(
        Topic::kWatch,
        [weak = weak_from_this(), id = world->id()](std::string_view question) {
          const auto self = weak.lock();
          const auto head = wire::take<QuestionHead>(question);
          return self && head.world == id ? self->answer(head, question) : "";
        },
        world->id());
    const std::scoped_lock lock(mutex_);
    world_ = std::move(world);
    changed_.notify_all();
  }

  std::string answer(const QuestionHead& head, std::string_view argument) {
    if (log_->has_given_up()) return "";
    switch (head.question) {
      case Question::kProgress:
        return wire::encode(progress_for(head.judge));
      case Question::kChannels:
        return wire::encode(
            log_->describe_channels(wire::decode<std::vector<ChannelKey>>(argument)));
      case Question::kSums:
        return wire::encode(log_->sums(wire::decode<std::vector<CallRange>>(argument)));
      case Question::kHistory:
        return wire::encode(log_->history(wire::decode<CallRange>(argument)));
      case Question::kOpenCalls:
        return wire::encode(log_->open_calls());
      default:
        take_order(head.question, argument);
        return wire::encode(true);
    }
  }

  RankProgress progress_for(int judge) {
    const bool is_leaving = is_leaving_.load();  // It is read first, so that the counts are final.
    RankProgress progress = log_->progress();
    const std::scoped_lock lock(mutex_);
    progress.is_leaving = is_leaving;
    progress.threads = threads_;
    ++rounds_;
    if (is_leaving) ++rounds_while_leaving_;
    if (judge < options_.rank) has_heard_from_judge_ = true;
    changed_.notify_all();
    return progress;
  }

  void take_order(Question question, std::string_view argument) {
    const std::scoped_lock lock(mutex_);
    if (question == Question::kReport) reports_.push_back(wire::decode<Report>(argument));
    if (question == Question::kHandOver) departed_ = wire::decode<ProgressByRank>(argument);
    if (question == Question::kExamineThreads) examine_until_ = Clock::now() + kThreadsExaminedFor;
    changed_.notify_all();
  }

  void watch() {
    for (bool is_last = false; !is_last && !log_->has_given_up();) {
      options_.on_tick();
      log_->settle_announced(is_leaving_.load() ? Duration(0) : kTimeToRefuse);
      examine_threads();
      judge_if_due();
      is_last = may_leave();
      if (is_last && judge_) judge_->hand_over();
      take_reports();
      std::unique_lock lock(mutex_);
      if (!is_last && reports_.empty())
        changed_.wait_for(lock, is_leaving_.load() ? kTick / 5 : kTick);
    }
    judge_.reset();
  }

  // A result holds only while the same threads wait.
  void examine_threads() {
    std::unique_lock lock(mutex_);
    const bool is_wanted = Clock::now() < examine_until_ && !is_leaving_.load();
    if (!is_wanted) threads_ = ThreadState::kRunning;
    lock.unlock();
    const WaitingThreads waiting = is_wanted ? log_->waiting_threads() : WaitingThreads();
    if (!is_wanted || waiting.without_limit != last_waiting_) thread_check_.reset();
    last_waiting_ = waiting.without_limit;
    if (!is_wanted) return;
    const ThreadState state = thread_check_.update(waiting);
    lock.lock();
    threads_ = state;
  }

  bool should_judge() {
    const GroupState& group = world_->state();
    int ahead = 0;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (group.global(rank) < options_.rank && group.state_of(rank) == PeerState::kActive) ++ahead;
    }
    const std::scoped_lock lock(mutex_);
    if (std::exchange(has_heard_from_judge_, false)) judge_silence_ = Stopwatch();
    return ahead == 0 || judge_silence_.elapsed() > kJudgeSilence + ahead * kSilencePerRank;
  }

  void judge_if_due() {
    if (!should_judge()) return judge_.reset();
    if (!judge_) judge_.emplace(*world_);
    std::unique_lock lock(mutex_);
    judge_->take_over(std::exchange(departed_, {}));
    lock.unlock();
    if (Clock::now() < next_round_ && !is_leaving_.load() && !judge_->is_urgent()) return;
    judge_->run_round();
    next_round_ = Clock::now() + kRoundInterval;
  }

  // A leaving rank waits until it has been asked twice, because the judge has dealt with one
  // round's answers only when it begins the next.
  bool may_leave() {
    if (!is_leaving_.load()) return false;
    const Duration waited = (since_leaving_ ? *since_leaving_ : since_leaving_.emplace()).elapsed();
    const bool is_too_soon = waited < kTimeToExplainFailure && log_->progress().has_failed_call;
    const std::scoped_lock lock(mutex_);
    if (is_too_soon) rounds_while_leaving_ = 0;
    return rounds_while_leaving_ >= 2 || waited > kJudgeGrace;
  }

  void take_reports() {
    std::unique_lock lock(mutex_);
    const std::vector<Report> reports = reports_;
    if (reports.empty()) return;
    lock.unlock();
    for (const Report& report : reports) {
      if (printed_.insert(report.subject).second) act_on(report);
    }
    lock.lock();
    reports_.erase(reports_.begin(), reports_.begin() + std::ssize(reports));
    changed_.notify_all();
  }

  void act_on(const Report& report) {
    if (!report.is_fatal) {
      if (!options_.is_quiet_until_used || log_->has_calls()) warn(report.text);
      return;
    }
    warn(options_.aborts
             ? cat(report.text, "\n  STRETTO_WATCH=abort ends rank ", options_.rank, ".")
             : report.text);
    runtime_.status().note_failure(report.text);
    if (options_.on_fatal_report) options_.on_fatal_report(report);
    if (options_.aborts) end_stuck_process();
  }

  Options options_;
  ForkGuard fork_;
  Runtime& runtime_ = process_runtime();
  std::shared_ptr<CallLog> log_ =
      std::make_shared<CallLog>(runtime_.status(), options_.rank, options_.name);
  std::atomic<bool> is_leaving_ = false;
  std::atomic<bool> is_cancelled_ = false;

  std::mutex mutex_;  // It guards the members up to the next blank line.
  std::condition_variable changed_;
  std::shared_ptr<Communicator> world_;  // The thread may read it without the mutex.
  bool has_ended_ = false;
  bool has_heard_from_judge_ = false;
  std::uint64_t rounds_ = 0;
  int rounds_while_leaving_ = 0;
  std::vector<Report> reports_;  // Each stays until the thread has acted on it.
  ProgressByRank departed_;
  Clock::time_point examine_until_;
  ThreadState threads_ = ThreadState::kRunning;

  // Only the thread uses these.
  std::optional<Judge> judge_;
  Stopwatch judge_silence_;
  Clock::time_point next_round_;
  std::optional<Stopwatch> since_leaving_;
  ThreadCheck thread_check_{runtime_};
  std::vector<pthread_t> last_waiting_;
  std::set<std::string> printed_;
};

Watcher::Watcher(Options options) : worker_(std::make_shared<Worker>(std::move(options))) {
  worker_->start();
}

Watcher::~Watcher() {
  worker_->leave();
  worker_->close();
}

const std::shared_ptr<CallLog>& Watcher::log() const { return worker_->log(); }

void Watcher::await_verdict() { worker_->await_verdict(); }

void Watcher::leave() { worker_->leave(); }

}  // namespace stretto::detail::watch
