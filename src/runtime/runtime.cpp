#include "runtime/runtime.h"

#include <new>
#include <thread>

#include "base/errors.h"

namespace stretto::detail {
namespace {

Board& make_board(Node& node) {
  const Range range = node.arena().allocate(sizeof(Board), sizeof(Board));
  node.self()->root().board = range.offset;
  return *new (node.self()->mapping().at(range.offset)) Board;
}

}  // namespace

bool Program::single_threaded() { return program_threads() <= 1; }

Runtime::Runtime(std::shared_ptr<Directory> directory)
    : node_(std::move(directory)), board_(make_board(node_)) {}

void Runtime::throw_forked() {
  throw Error(ErrorKind::kAborted,
              "this process is a forked child, and cannot use its parent's groups or work");
}

std::shared_ptr<Lane> Runtime::lane_of(StreamId stream) {
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Lane>& lane = lanes_[stream];
  if (!lane) lane = std::make_shared<Lane>();
  return lane;
}

void Runtime::count_group(Crowding crowding, int change) {
  const std::scoped_lock lock(mutex_);
  groups_by_crowding_.at(static_cast<std::size_t>(crowding)) += change;
  std::size_t worst = groups_by_crowding_.size() - 1;
  while (worst > 0 && groups_by_crowding_[worst] == 0) --worst;
  crowding_.store(static_cast<Crowding>(worst));
}

void Runtime::enrol(const std::shared_ptr<Communicator>& group) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(groups_, [](const auto& weak) { return weak.expired(); });
  groups_.push_back(group);
}

void Runtime::expect_end(Life end) {
  node_.self()->root().liveness.announce(end, false);
  record_.note_life(end);
  tell_of_end(end, false);
}

void Runtime::on_end(std::function<void(Life, bool)> tell) {
  const std::scoped_lock lock(mutex_);
  told_of_end_.push_back(std::move(tell));
}

void Runtime::tell_of_end(Life end, bool now) {
  std::unique_lock lock(mutex_);
  const auto listeners = told_of_end_;
  lock.unlock();
  for (const auto& tell : listeners) tell(end, now);
}

void Runtime::leave(Life end) {
  if (in_forked_child()) return;
  engine_.leave_sweeping_to_this_thread();
  expect_end(end);
  // After a crash the peers should hear at once.
  engine_.drain(nullptr, end == Life::kLeft ? kClosingGrace : Duration(0));
  std::vector<std::weak_ptr<Communicator>> groups;
  {
    const std::scoped_lock lock(mutex_);
    groups.swap(groups_);
  }
  node_.self()->root().liveness.announce(end, true);
  for (const auto& weak : groups) {
    if (const auto group = weak.lock()) group->close(Duration(0));
  }
  tell_of_end(end, true);
  const auto deadline = Clock::now() + 3 * kClosingGrace;
  while (!engine_.is_quiet() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Runtime::retire(std::vector<Range> ranges, std::function<bool()> unused) {
  {
    const std::scoped_lock lock(mutex_);
    retired_.push_back({std::move(ranges), std::move(unused)});
  }
  release_retired();
}

void Runtime::release_retired() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(retired_, [&](const Retired& retired) {
    if (!retired.unused()) return false;
    for (const Range& range : retired.ranges) node_.arena().release(range);
    return true;
  });
}

void Runtime::set_last_error(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  board_.last_error.write({message});
  record_.note_error(message);
}

std::string Runtime::suspected_cycle() {
  const std::scoped_lock lock(mutex_);
  return suspected_cycle_;
}

void Runtime::set_suspected_cycle(const std::string& cycle) {
  const std::scoped_lock lock(mutex_);
  suspected_cycle_ = cycle;
}

}  // namespace stretto::detail
