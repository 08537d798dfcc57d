#include "hosts/multi_host_communicator.h"

#include "base/errors.h"
#include "hosts/hierarchical_collective.h"
#include "hosts/net_send_recv.h"

namespace stretto::detail {
namespace {

class MultiHostCommunicator final : public Communicator {
 public:
  explicit MultiHostCommunicator(const Setup& setup)
      : Communicator(setup.rank, setup.size),
        group_(setup),
        scheduler_(group_.runtime.scheduler()) {}
  ~MultiHostCommunicator() override { close(kClosingGrace); }
  MultiHostCommunicator(const MultiHostCommunicator&) = delete;
  MultiHostCommunicator& operator=(const MultiHostCommunicator&) = delete;

  void meet() {
    std::array<std::uint64_t, 2> facts = {rank() == 0 ? group_.local->id() : 0,
                                          group_.members.loose_dtypes() ? 1U : 0U};
    const BufferList side = BufferList::single(facts.data(), facts.size());
    const Call call({Op::kAllReduce, DType::kUInt64, ReduceOp::kMax}, side, side);
    start(TaskKind::kCollective, std::make_unique<SingleCall>(call, size(), nullptr), nullptr)
        ->wait();
    id_ = facts[0];
    group_.loose_dtypes = facts[1] != 0;
    if (group_.loose_dtypes) group_.members.loosen_dtypes();
    group_.set_up = true;
  }

  int run(const Call& call) override {
    validate(call, size());
    const auto task =
        submit(kind_of(call.signature.op), std::make_unique<SingleCall>(call, size(), nullptr));
    task->wait();
    return task->source();
  }

  std::shared_ptr<Task> submit(TaskKind kind,
                               std::unique_ptr<CallSequence> call_sequence) override {
    return start(kind, std::move(call_sequence), current_stream());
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
    if (!group_.runtime.in_forked_child()) scheduler_.flush(this);
  }

  void close(Duration grace) override {
    if (group_.runtime.in_forked_child()) return;
    scheduler_.drain(this, grace);
    group_.close();
    scheduler_.drain(this, kForever);
    scheduler_.free_deferred();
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
  std::shared_ptr<Task> start(TaskKind kind, std::unique_ptr<CallSequence> call_sequence,
                              StreamId stream) {
    group_.runtime.check_not_forked();
    Submission submission = {.kind = kind, .stream = stream, .owner = this, .spans_hosts = true};
    try {
      if (kind == TaskKind::kCollective || group_.members.failed()) group_.members.check();
      if (kind == TaskKind::kTransfer) {
        if (stream != nullptr) submission.queue = group_.runtime.queue_of(stream);
        submission.state_machine = std::make_unique<NetSendRecv>(group_, post_, *call_sequence);
      } else {
        MultiHostGroup::Line& line = group_.line_of(stream);
        submission.queue = line.local->queue();
        submission.state_machine =
            std::make_unique<HierarchicalCollective>(group_, line, *call_sequence);
      }
    } catch (const Error& error) {
      throw group_.fail(error);
    }
    submission.call_sequence = std::move(call_sequence);
    auto task = scheduler_.submit(std::move(submission));
    if (group_.members.failed()) scheduler_.on_failure();
    return task;
  }

  MultiHostGroup group_;
  Scheduler& scheduler_;
  NetMatcher post_{group_};
  std::uint64_t id_ = 0;
};

}  // namespace

std::shared_ptr<Communicator> join_across_hosts(const Setup& setup) {
  const auto group = setup.runtime->owning(new MultiHostCommunicator(setup));
  group->meet();
  return group;
}

}  // namespace stretto::detail
