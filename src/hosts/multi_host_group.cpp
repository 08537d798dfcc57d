#include "hosts/multi_host_group.h"

#include "base/errors.h"

namespace stretto::detail {
namespace {

Setup local_part(const Setup& setup, const Topology& topology) {
  Setup part = {.runtime = setup.runtime,
                .rank = topology.local_rank_of(setup.rank),
                .options = setup.options,
                .tuning = setup.tuning,
                .silent = true};
  for (const int member : topology.members(topology.host_of(setup.rank))) {
    ++part.size;
    part.global_ranks.push_back(setup.global_ranks[member]);
    part.known.push_back(setup.known[member]);
  }
  return part;
}

}  // namespace

Topology topology_of(const Setup& setup) {
  std::vector<int> marks;
  marks.reserve(setup.addresses.size());
  for (const int address : setup.addresses) marks.push_back(setup.network->hosts[address].number);
  return Topology(marks);
}

MultiHostGroup::MultiHostGroup(const Setup& setup)
    : setup(setup),
      runtime(*setup.runtime),
      network(*setup.network),
      rank(setup.rank),
      size(setup.size),
      topology(topology_of(setup)),
      host(topology.host_of(rank)),
      group_key(network.next_key(setup.options.name, setup.addresses)),
      local(HostCommunicator::join(local_part(setup, topology))),
      members(local->members()),
      closed_(size) {
  for (int other = 0; other < size; ++other) rank_at_[setup.addresses[other]] = other;
  network.listen(group_key, [this](const Network::Message& notice) { hear(notice); });
}

MultiHostGroup::~MultiHostGroup() { network.forget(group_key); }

MultiHostGroup::Line& MultiHostGroup::line_of(StreamId stream) {
  Channel& channel = local->channel_of(stream);
  const std::uint64_t key = hash_of(stream != nullptr ? *stream : "") | std::uint64_t{1} << 63;
  const std::scoped_lock lock(mutex_);
  Line& line = lines_[key];
  if (line.local == nullptr) {
    line.local = &channel;
    line.key = key;
    line.named = stream != nullptr;
    line.label = label_of(members, stream);
  }
  return line;
}

std::vector<int> MultiHostGroup::global(std::vector<int> ranks) const {
  for (int& other : ranks) other = global(other);
  return ranks;
}

std::string MultiHostGroup::name_of_host(int number) const {
  const std::vector<int>& ranks = topology.members(number);
  return cat("host ", quote(network.hosts[setup.addresses[ranks[0]]].name), " (",
             rank_list(global(ranks)), ")");
}

void MultiHostGroup::send(int to, MatchKey key, const NetBuffer& buffer,
                          const std::shared_ptr<Outbox>& outbox) const {
  key.group = group_key;
  network.send(setup.addresses[to], key, buffer, outbox);
}

std::optional<NetBuffer> MultiHostGroup::take(int from, MatchKey key) const {
  key.group = group_key;
  return network.take(setup.addresses[from], key);
}

std::deque<Network::Message> MultiHostGroup::take_mail() const {
  auto messages = network.take_mail(group_key);
  for (Network::Message& message : messages) message.from = rank_at_.at(message.from);
  return messages;
}

std::optional<ExitState> MultiHostGroup::fate_of(int other) const {
  if (is_local(other)) {
    const int local_rank = topology.local_rank_of(other);
    return members.gone(local_rank) ? std::optional(members.end_of(local_rank)) : std::nullopt;
  }
  const bool closed = closed_[other].load();
  const auto [end, lost, quiet] = network.peer(setup.addresses[other]);
  if (!quiet || !(closed || lost)) return std::nullopt;
  return end == ExitState::kKilled && (closed || closed_[other].load()) ? ExitState::kRunning : end;
}

void MultiHostGroup::tell_remote_ranks(ControlMessage notice, const NetBuffer& buffer) const {
  for (int other = 0; other < size; ++other) {
    if (!is_local(other))
      send(other, {0, MatchKey::kNotice, static_cast<std::uint64_t>(notice)}, buffer);
  }
}

Error MultiHostGroup::fail(const Error& cause) {
  Error first = members.fail(members.alarm().value_or(cause));
  const std::string_view text = first.what();
  if (!told_.exchange(true))
    tell_remote_ranks(ControlMessage::kFailed,
                      NetBuffer::of(first.kind(), text.data(), text.size()));
  return first;
}

void MultiHostGroup::close() {
  if (const auto cause = members.alarm(); cause && !told_.load()) fail(*cause);
  if (!told_.exchange(true)) tell_remote_ranks(ControlMessage::kClosed, {});
  members.close();
}

std::uint64_t MultiHostGroup::ask(const std::vector<int>& ranks, std::uint64_t line) {
  const std::uint64_t number = ++questions_;
  const MatchKey key = {0, MatchKey::kNotice, static_cast<std::uint64_t>(ControlMessage::kQuestion),
                        number};
  for (const int other : ranks) send(other, key, NetBuffer::of(line));
  return number;
}

void MultiHostGroup::hear(const Network::Message& notice) {
  const int from = rank_at_.at(notice.from);
  switch (static_cast<ControlMessage>(notice.key.serial)) {
    case ControlMessage::kClosed:
      closed_[from].store(true);
      break;
    case ControlMessage::kFailed:
      told_.store(true);
      members.alert(
          {notice.buffer.head<ErrorKind>(), std::string(notice.buffer.text_after<ErrorKind>())});
      closed_[from].store(true);
      break;
    case ControlMessage::kQuestion:
      std::unique_lock lock(mutex_);
      const auto line = lines_.find(notice.buffer.head<std::uint64_t>());
      const std::uint64_t calls = line != lines_.end() ? line->second.calls.load() : 0;
      lock.unlock();
      const std::string text = describe_process(*runtime.endpoint().self(), global(rank));
      send(from, {0, MatchKey::kAnswer, notice.key.step},
           NetBuffer::of(calls, text.data(), text.size()));
  }
}

}  // namespace stretto::detail
