#include "support/wires.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace stretto::test {

class Wires::End final : public detail::TwoSided {
 public:
  End(Wires& wires, Name name)
      : wires_(wires), name_(std::move(name)), thread_([this] { report(); }) {}
  ~End() override { End::stop(); }
  End(const End&) = delete;
  End& operator=(const End&) = delete;

  void start() override {}

  void send(int peer, Tag tag, std::span<const std::byte> bytes, Completion /*completion*/,
            Done done) override {
    const std::scoped_lock lock(wires_.mutex_);
    wires_.wires_[{name_.first, name_.second, peer, tag}].sends.push_back(
        {{const_cast<std::byte*>(bytes.data()), bytes.size()}, std::move(done)});
    wires_.settle();
  }

  void receive(int peer, Tag tag, std::span<std::byte> bytes, Done done) override {
    const std::scoped_lock lock(wires_.mutex_);
    wires_.wires_[{name_.first, peer, name_.second, tag}].receives.push_back(
        {bytes, std::move(done)});
    wires_.settle();
  }

  bool can_disconnect() const override { return true; }
  void disconnect(int peer) override {
    const std::scoped_lock lock(wires_.mutex_);
    wires_.disconnected_.emplace(name_.second, peer);
    wires_.settle();
  }

  void stop() override {
    {
      const std::scoped_lock lock(wires_.mutex_);
      wires_.closed_.insert(name_);
      wires_.settle();
    }
    if (thread_.joinable()) thread_.join();
  }

  bool stopped() const override { return !thread_.joinable(); }

 private:
  void report() {
    std::unique_lock lock(wires_.mutex_);
    auto& reports = wires_.reports_[name_];
    while (!wires_.closed_.contains(name_)) {
      if (reports.empty()) {
        wires_.changed_.wait(lock);
        continue;
      }
      const auto due = std::exchange(reports, {});
      lock.unlock();
      for (const auto& tell : due) tell();
      lock.lock();
    }
  }

  Wires& wires_;
  Name name_;
  std::thread thread_;
};

std::unique_ptr<detail::TwoSided> Wires::connect(const std::string& key, int rank) {
  return std::make_unique<End>(*this, Name(key, rank));
}

void Wires::settle() {
  for (auto& [name, wire] : wires_) {
    if (wire.sends.empty() && wire.receives.empty()) continue;
    const auto& [key, from, to, tag] = name;
    const auto finish = [&, &key = key](std::deque<Posted>& queue, int rank, bool ok) {
      reports_[{key, rank}].emplace_back([done = std::move(queue.front().done), ok] { done(ok); });
      queue.pop_front();
    };
    while (disconnected_.contains({from, to}) && !wire.sends.empty())
      finish(wire.sends, from, false);
    while (disconnected_.contains({to, from}) && !wire.receives.empty())
      finish(wire.receives, to, false);
    if (cut_.contains(std::minmax(from, to))) continue;
    const bool lost = closed_.contains({key, from}) || closed_.contains({key, to}) ||
                      dropped_.contains(from) || dropped_.contains(to);
    while (lost && !wire.sends.empty()) finish(wire.sends, from, false);
    while (lost && !wire.receives.empty()) finish(wire.receives, to, false);
    while (!wire.sends.empty() && !wire.receives.empty()) {
      if (wire.sends.front().bytes.size() > wire.receives.front().bytes.size()) std::abort();
      std::ranges::copy(wire.sends.front().bytes, wire.receives.front().bytes.begin());
      finish(wire.sends, from, true);
      finish(wire.receives, to, true);
    }
  }
  changed_.notify_all();
}

void Wires::cut(int a, int b) {
  const std::scoped_lock lock(mutex_);
  cut_.insert(std::minmax(a, b));
}

void Wires::drop(int rank) {
  const std::scoped_lock lock(mutex_);
  dropped_.insert(rank);
  settle();
}

}  // namespace stretto::test
