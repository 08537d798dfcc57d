#include "record/record.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/system.h"
#include "record/file.h"

namespace stretto::detail {
namespace {

using record::Kind;

// `read(position)` copies a slot.
template <class Read>
LastCalls newest_calls(std::uint64_t positions, std::uint64_t slots, int count, Read read) {
  constexpr std::uint64_t kFarthest = 4096;
  LastCalls calls;
  for (std::uint64_t back = 1; back <= std::min({positions, slots, kFarthest}) && count > 0;
       ++back) {
    const record::Slot slot = read((positions - back) % slots);
    if (slot.kind_at(positions - back) != Kind::kStart) continue;
    const auto start = std::bit_cast<record::Start>(slot.words);
    if (calls.text.empty()) calls.newest_site = start.site;
    calls.text +=
        cat(calls.text.empty() ? "" : "; ", describe(start.signature, start.count, start.tag),
            " as call ", std::uint64_t{start.number}, " of ", start.group.view());
    --count;
  }
  return calls;
}

}  // namespace

LastCalls SharedRecord::last_calls(int count) {
  const auto path = file.read();
  if (!path) {
    return newest_calls(
        std::atomic_ref(positions).load(), slots.size(), count, [&](std::size_t index) {
          record::Slot slot = {std::atomic_ref(slots[index].stamp).load(), {}};
          std::ranges::transform(slots[index].words, slot.words.begin(),
                                 [](std::uint64_t& word) { return std::atomic_ref(word).load(); });
          return slot;
        });
  }
  const Descriptor opened(open(path->bytes.data(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  record::FileHeader header;
  if (pread(opened.get(), &header, sizeof header, 0) != sizeof header) {
    return {cat("what its record says, which cannot be read from ", path->view())};
  }
  return newest_calls(header.positions, header.slots, count, [&](std::size_t index) {
    record::Slot slot{};
    const auto offset = static_cast<off_t>(record_file_bytes(index));
    return pread(opened.get(), &slot, sizeof slot, offset) > 0 ? slot : record::Slot{};
  });
}

[[gnu::tls_model("initial-exec")]] constinit thread_local QuickClock Record::clock_;

Record::~Record() {
  note_exit_state(ExitState::kClean);
  if (header_ != nullptr) unmap_record_file(*header_);
}

bool Record::keep(const Settings& settings, std::uint64_t group, int rank) {
  const std::scoped_lock lock(mutex_);
  if (settings.trace.empty()) return false;
  if (std::exchange(tried_, true)) return header_ != nullptr;
  try {
    const auto [path, header] = create_record_file(settings, group, rank);
    header_ = header;
    header->host_offset = host_offset_.count();
    auto* const slots = reinterpret_cast<std::byte*>(header) + record_file_bytes(0);
    in_file_ = {&header->positions, reinterpret_cast<record::Slot*>(slots), header->slots - 1};
    append_new_sites();
    shared_.file.write({path});
    ring_.store(&in_file_, std::memory_order_release);
  } catch (const std::exception& error) {
    warn(cat("rank ", rank, " goes on without STRETTO_TRACE: ", error.what()));
  }
  return header_ != nullptr;
}

void Record::note_exit_state(ExitState exit_state) {
  const std::scoped_lock lock(mutex_);
  if (header_ != nullptr) header_->exit_state = static_cast<std::uint64_t>(exit_state);
}

void Record::note_error(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  if (header_ != nullptr && header_->first_error.view().empty()) header_->first_error = {message};
}

void Record::note_host_offset(Duration offset) {
  const std::scoped_lock lock(mutex_);
  if (header_ == nullptr) host_offset_ = offset;
}

std::optional<std::uint32_t> Record::name_channel(std::uint64_t group, std::span<const int> ranks,
                                                  int own_rank, const std::string& name,
                                                  std::string_view stream) {
  const record::ChannelName head = {
      group, static_cast<std::uint32_t>(ranks.size()), static_cast<std::uint32_t>(own_rank),
      static_cast<std::uint32_t>(name.size()), static_cast<std::uint32_t>(stream.size())};
  std::string rest(reinterpret_cast<const char*>(ranks.data()), ranks.size_bytes());
  const std::scoped_lock lock(mutex_);
  if (append_name(head, rest.append(name).append(stream), header_->names_bytes)) return channels_++;
  if (!std::exchange(names_full_, true)) warn("the record has no room for further groups");
  return std::nullopt;
}

void Record::name_sites() {
  const std::scoped_lock lock(mutex_);
  if (header_ != nullptr) append_new_sites();
}

// Sites may take only the first half of the room, so that groups always find some.
void Record::append_new_sites() {
  for (const std::size_t count = count_sites(); sites_ < count; ++sites_) {
    const SiteText site = text_of_site(sites_);
    const std::string rest = cat(site.caller.view(), "\n", site.thread.view());
    append_name({.group = sites_,
                 .size = 0,
                 .own_rank = static_cast<std::uint32_t>(site.issuer),
                 .name_bytes = static_cast<std::uint32_t>(site.place.view().size()),
                 .stream_bytes = static_cast<std::uint32_t>(rest.size())},
                cat(site.place.view(), rest), header_->names_bytes / 2);
  }
}

void Record::add_span(std::string_view label, Duration begin) {
  if (ring_.load(std::memory_order_acquire) != &in_file_) return;
  const record::Span span = {begin.count(), time_on(CLOCK_MONOTONIC).count(), label};
  in_file_.write(in_file_.take(1), record::Kind::kSpan, std::bit_cast<record::Words>(span));
}

bool Record::append_name(const record::ChannelName& head, std::string_view rest,
                         std::size_t limit) {
  std::string bytes(reinterpret_cast<const char*>(&head), sizeof head);
  bytes.append(rest).resize(round_up(bytes.size(), sizeof(std::uint64_t)));
  const std::uint64_t used = header_->names_used;
  if (used + bytes.size() > limit) return false;
  bytes.copy(reinterpret_cast<char*>(header_) + record::kHeaderBytes + used, bytes.size());
  std::atomic_ref(header_->names_used).store(used + bytes.size(), std::memory_order_release);
  return true;
}

void Record::write_more(std::uint64_t position, std::span<const std::uint64_t> more) {
  for (std::size_t at = 0; at < more.size(); at += kWords) {
    record::Words words{};
    std::ranges::copy(more.subspan(at, std::min(kWords, more.size() - at)), words.begin());
    in_file_.write(position++, Kind::kMore, words);
  }
}

}  // namespace stretto::detail
