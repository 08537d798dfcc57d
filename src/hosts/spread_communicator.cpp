#include "hosts/spread_communicator.h"

#include "base/errors.h"
#include "hosts/spread_collective.h"
#include "hosts/spread_transfer.h"

namespace stretto::detail {
namespace {

class SpreadCommunicator final : public Communicator {
 public:
  explicit SpreadCommunicator(const Setup& setup)
      : Communicator(setup.rank, setup.size), group_(setup), engine_(group_.runtime.engine()) {}
  ~SpreadCommunicator() override { close(kClosingGrace); }
  SpreadCommunicator(const SpreadCommunicator&) = delete;
  SpreadCommunicator& operator=(const SpreadCommunicator&) = delete;

  void meet() {
    std::array<std::uint64_t, 2> facts = {rank() == 0 ? group_.local->id() : 0,
                                          group_.members.loose_dtypes() ? 1U : 0U};
    const Side side = Side::single(facts.data(), facts.size());
    const Call call({Op::kAllReduce, DType::kUInt64, ReduceOp::kMax}, side, side);
    start(TaskKind::kCollective, std::make_unique<SingleJob>(call, size(), nullptr), nullptr)
        ->wait();
    id_ = facts[0];
    group_.loose_dtypes = facts[1] != 0;
    if (group_.loose_dtypes) group_.members.loosen_dtypes();
    group_.set_up = true;
  }

  int run(const Call& call) override {
    validate(call, size());
    const auto task =
        submit(kind_of(call.signature.op), std::make_unique<SingleJob>(call, size(), nullptr));
    task->wait();
    return task->source();
  }

  std::shared_ptr<Task> submit(TaskKind kind, std::unique_ptr<Job> job) override {
    return start(kind, std::move(job), current_stream());
  }

  void abort() override {
    if (group_.runtime.in_forked_child()) return;
    group_.fail({ErrorKind::kAborted, cat("group ", quote(group_.members.name()),
                                          " was aborted by rank ", group_.global(rank()))});
  }

  void fail(ErrorKind kind, const std::string& cause) override {
    group_.fail({kind, cat("group ", quote(group_.members.name()), ": ", cause)});
  }

  void flush() override {
    if (!group_.runtime.in_forked_child()) engine_.flush(this);
  }

  void close(Duration grace) override {
    if (group_.runtime.in_forked_child()) return;
    engine_.drain(this, grace);
    group_.close();
    engine_.drain(this, kForever);
    engine_.sweep();
  }

  std::optional<Error> failure() override { return group_.local->failure(); }
  Duration timeout() const override { return group_.members.timeout(); }
  void set_timeout(Duration timeout) override { group_.members.set_timeout(timeout); }
  std::uint64_t id() const override { return id_; }

  void rename(const std::string& name) override {
    group_.local->rename(name);
    group_.line_of(nullptr).label = label_of(group_.members, nullptr);
  }

  Setup subgroup(const std::vector<int>& ranks) const override {
    return part_of(group_.setup, ranks);
  }

 private:
  std::shared_ptr<Task> start(TaskKind kind, std::unique_ptr<Job> job, StreamId stream) {
    group_.runtime.check_not_forked();
    Submission submission = {.kind = kind, .stream = stream, .owner = this, .spans_hosts = true};
    try {
      if (kind == TaskKind::kCollective || group_.members.failed()) group_.members.check();
      if (kind == TaskKind::kTransfer) {
        if (stream != nullptr) submission.lane = group_.runtime.lane_of(stream);
        submission.operation = std::make_unique<SpreadTransfer>(group_, post_, *job);
      } else {
        Spread::Line& line = group_.line_of(stream);
        submission.lane = line.local->lane();
        submission.operation = std::make_unique<SpreadCollective>(group_, line, *job);
      }
    } catch (const Error& error) {
      throw group_.fail(error);
    }
    submission.job = std::move(job);
    auto task = engine_.submit(std::move(submission));
    if (group_.members.failed()) engine_.on_failure();
    return task;
  }

  Spread group_;
  Engine& engine_;
  Post post_{group_};
  std::uint64_t id_ = 0;
};

}  // namespace

std::shared_ptr<Communicator> join_across_hosts(const Setup& setup) {
  const auto group = setup.runtime->owning(new SpreadCommunicator(setup));
  group->meet();
  return group;
}

}  // namespace stretto::detail
