#include "hosts/spread.h"

#include "base/errors.h"

namespace stretto::detail {
namespace {

Setup local_part(const Setup& setup, const Layout& layout) {
  Setup part = {.runtime = setup.runtime,
                .rank = layout.place_of(setup.rank),
                .options = setup.options,
                .tuning = setup.tuning,
                .silent = true};
  for (const int member : layout.members(layout.host_of(setup.rank))) {
    ++part.size;
    part.global_ranks.push_back(setup.global_ranks[member]);
    part.known.push_back(setup.known[member]);
  }
  return part;
}

}  // namespace

Layout layout_of(const Setup& setup) {
  std::vector<int> marks;
  marks.reserve(setup.addresses.size());
  for (const int address : setup.addresses) marks.push_back(setup.network->hosts[address].number);
  return Layout(marks);
}

Spread::Spread(const Setup& setup)
    : setup(setup),
      runtime(*setup.runtime),
      network(*setup.network),
      rank(setup.rank),
      size(setup.size),
      layout(layout_of(setup)),
      host(layout.host_of(rank)),
      group_key(network.next_key(setup.options.name, setup.addresses)),
      local(HostCommunicator::join(local_part(setup, layout))),
      members(local->members()),
      closed_(size) {
  for (int other = 0; other < size; ++other) rank_at_[setup.addresses[other]] = other;
  network.listen(group_key, [this](const Network::Message& notice) { hear(notice); });
}

Spread::~Spread() { network.forget(group_key); }

Spread::Line& Spread::line_of(StreamId stream) {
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

std::vector<int> Spread::global(std::vector<int> ranks) const {
  for (int& other : ranks) other = global(other);
  return ranks;
}

std::string Spread::name_of_host(int number) const {
  const std::vector<int>& ranks = layout.members(number);
  return cat("host ", quote(network.hosts[setup.addresses[ranks[0]]].name), " (",
             rank_list(global(ranks)), ")");
}

void Spread::send(int to, Topic topic, const Parcel& parcel,
                  const std::shared_ptr<Outbox>& outbox) const {
  topic.group = group_key;
  network.send(setup.addresses[to], topic, parcel, outbox);
}

std::optional<Parcel> Spread::take(int from, Topic topic) const {
  topic.group = group_key;
  return network.take(setup.addresses[from], topic);
}

std::deque<Network::Message> Spread::take_mail() const {
  auto messages = network.take_mail(group_key);
  for (Network::Message& message : messages) message.from = rank_at_.at(message.from);
  return messages;
}

std::optional<Life> Spread::fate_of(int other) const {
  if (is_local(other)) {
    const int place = layout.place_of(other);
    return members.gone(place) ? std::optional(members.end_of(place)) : std::nullopt;
  }
  const bool closed = closed_[other].load();
  const auto [end, lost, quiet] = network.peer(setup.addresses[other]);
  if (!quiet || !(closed || lost)) return std::nullopt;
  return end == Life::kDied && (closed || closed_[other].load()) ? Life::kAlive : end;
}

void Spread::tell_remote_ranks(Notice notice, const Parcel& parcel) const {
  for (int other = 0; other < size; ++other) {
    if (!is_local(other))
      send(other, {0, Topic::kNotice, static_cast<std::uint64_t>(notice)}, parcel);
  }
}

Error Spread::fail(const Error& cause) {
  Error first = members.fail(members.alarm().value_or(cause));
  const std::string_view text = first.what();
  if (!told_.exchange(true))
    tell_remote_ranks(Notice::kFailed, Parcel::of(first.kind(), text.data(), text.size()));
  return first;
}

void Spread::close() {
  if (const auto cause = members.alarm(); cause && !told_.load()) fail(*cause);
  if (!told_.exchange(true)) tell_remote_ranks(Notice::kClosed, {});
  members.close();
}

std::uint64_t Spread::ask(const std::vector<int>& ranks, std::uint64_t line) {
  const std::uint64_t number = ++questions_;
  const Topic topic = {0, Topic::kNotice, static_cast<std::uint64_t>(Notice::kQuestion), number};
  for (const int other : ranks) send(other, topic, Parcel::of(line));
  return number;
}

void Spread::hear(const Network::Message& notice) {
  const int from = rank_at_.at(notice.from);
  switch (static_cast<Notice>(notice.topic.serial)) {
    case Notice::kClosed:
      closed_[from].store(true);
      break;
    case Notice::kFailed:
      told_.store(true);
      members.alert(
          {notice.parcel.head<ErrorKind>(), std::string(notice.parcel.text_after<ErrorKind>())});
      closed_[from].store(true);
      break;
    case Notice::kQuestion:
      std::unique_lock lock(mutex_);
      const auto line = lines_.find(notice.parcel.head<std::uint64_t>());
      const std::uint64_t calls = line != lines_.end() ? line->second.calls.load() : 0;
      lock.unlock();
      const std::string text = account_of(*runtime.node().self(), global(rank));
      send(from, {0, Topic::kAnswer, notice.topic.step},
           Parcel::of(calls, text.data(), text.size()));
  }
}

}  // namespace stretto::detail
