#include "transport/shm/shm_peers.h"

#include <cstring>
#include <ctime>
#include <new>
#include <utility>

#include "base/system.h"
#include "base/wire.h"
#include "status/process_report.h"
#include "transport/shm/channel.h"

namespace stretto::detail {

ShmPeers::ShmPeers(Runtime& runtime, GroupState& group, const Settings& settings, bool takes_cuda)
    : runtime_(runtime), group_(group), peers_(group.size()) {
  const std::size_t bytes = GroupBlock::bytes_for(group.size());
  address_ = {random_id(), allocate(bytes, bytes)};
  const std::shared_ptr<Process>& self = runtime.endpoint().self();
  auto* const block = new (self->mapping().at(address_.offset)) GroupBlock;
  for (int rank = 0; rank < group.size(); ++rank) new (&block->slot(rank)) GroupBlock::PeerSlot;
  const Parallel& parallel = group.options().parallel;
  block->resources = {Machine::read(), parallel.threads && parallel.run ? parallel.threads() : 1,
                      settings.cross_memory, runtime.crossovers()};
  block->proposed_id = static_cast<std::uint64_t>(std::time(nullptr)) << 32 | random_id() >> 32;
  block->loose_dtypes = settings.loose_dtypes;
  block->takes_cuda = takes_cuda;
  block->slot(group.rank()).nonce.store(address_.nonce);
  block->nonce.store(address_.nonce);
  peers_[group.rank()] = {self, block};
  group.share_error_flag(block->error_flag);
  group.add_monitor(*this);
}

ShmPeers::~ShmPeers() {
  GroupBlock* const own_block = &own();
  for (const ShmPeer& peer : peers_) {
    if (peer.block == nullptr) continue;
    GroupBlock::PeerSlot& slot = peer.block->slot(group_.rank());
    if (slot.nonce.load() == address_.nonce) slot.released.store(true);
  }
  if (!pairing_is_complete_) return;
  runtime_.retire(std::move(ranges_), [own_block, peers = std::move(peers_)] {
    for (int rank = 0; rank < std::ssize(peers); ++rank) {
      if (peers[rank].block == nullptr || peers[rank].process->header().liveness.dead()) continue;
      if (!own_block->slot(rank).released.load()) return false;
    }
    own_block->nonce.store(0);
    return true;
  });
}

Offset ShmPeers::allocate(std::size_t bytes, std::size_t committed_bytes) {
  const Range range = runtime_.endpoint().arena().allocate(bytes, committed_bytes);
  const std::scoped_lock lock(mutex_);
  ranges_.push_back(range);
  return range.offset;
}

void ShmPeers::set_process(int rank, std::shared_ptr<Process> process) {
  if (!is_paired(rank)) peers_[rank].process = std::move(process);
}

void ShmPeers::try_pair(int rank, std::shared_ptr<Process> process, BlockAddress address) {
  auto* const block = process->mapping().at<GroupBlock>(address.offset);
  if (block->nonce.load() != address.nonce) return;
  const std::uint64_t partner = block->slot(group_.rank()).nonce.load();
  // A block that has paired with this one is current, whatever has become of its owner since.
  if (partner != address_.nonce) {
    const bool is_active = ShmPeer{process, block}.is_active();
    if (partner != 0 || !is_active || block->nonce.load() != address.nonce) return;
  }
  peers_[rank] = {std::move(process), block};
  own().slot(rank).nonce.store(address.nonce);
}

std::vector<int> ShmPeers::yet_to_pair_back() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank == group_.rank() || !is_paired(rank)) continue;
    if (peers_[rank].block->slot(group_.rank()).nonce.load() != address_.nonce)
      ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> ShmPeers::poll_pairing() {
  std::vector<int> missing = group_.local_ranks();
  std::erase_if(missing, [&](int rank) { return is_paired(rank); });
  if (!missing.empty()) return missing;
  own().paired_with_all.store(true);
  missing = group_.local_ranks();
  std::erase_if(missing, [&](int rank) { return peers_[rank].block->paired_with_all.load(); });
  pairing_is_complete_ = missing.empty();
  return missing;
}

bool ShmPeers::publish_vote(const Vote& vote) {
  const std::scoped_lock lock(vote_mutex_);
  if (vote_of(group_.rank()).is_final) return false;
  const std::string with_length = wire::encode(wire::encode(vote));
  const Offset offset = allocate(with_length.size(), with_length.size());
  std::memcpy(peers_[group_.rank()].process->mapping().at(offset), with_length.data(),
              with_length.size());
  own().vote.store(offset);
  return true;
}

Vote ShmPeers::vote_of(int rank) {
  const ShmPeer& peer = peers_[rank];
  if (!is_paired(rank)) return {};
  // This is read first, so that the vote is the rank's last.
  const bool is_gone =
      peer.process->header().liveness.dead() || peer.block->state.load() == PeerState::kLeftGroup;
  Vote vote;
  if (const Offset offset = peer.block->vote.load()) {
    const std::uint32_t* const length = peer.process->mapping().at<std::uint32_t>(offset);
    vote = wire::decode<Vote>({reinterpret_cast<const char*>(length + 1), *length});
  }
  vote.is_final |= is_gone;
  return vote;
}

PeerState ShmPeers::state_of(int rank) {
  if (!peers_[rank].process) return PeerState::kActive;
  const auto finalizes = [&](int which) {
    return peers_[which].process->header().liveness.has_entered_mpi_finalize();
  };
  const PeerState state = peers_[rank].state();
  const bool waits_for_this_rank = finalizes(rank) && !finalizes(group_.rank());
  return state == PeerState::kActive && waits_for_this_rank ? PeerState::kExited : state;
}

std::optional<Failure> ShmPeers::failure_of(int rank) {
  const auto encoded = is_paired(rank) ? peers_[rank].block->failure.read() : std::nullopt;
  if (!encoded) return std::nullopt;
  return Failure::decode(encoded->view());
}

std::future<PeerStatus> ShmPeers::ask(int rank, std::string_view stream) {
  const ShmPeer& peer = peers_[rank];
  if (!peer.process) return {};
  PeerStatus status = {.joined = is_paired(rank),
                       .description = describe_process(*peer.process, group_.global(rank))};
  if (const Offset channel = status.joined ? find_channel(peer, stream) : 0) {
    status.uses_stream = true;
    const ChannelBlock& block = *peer.process->mapping().at<ChannelBlock>(channel);
    status.calls = block.calls_across_hosts.load();
    status.site = read_site(*peer.process, block.site_across_hosts.load());
  }
  return std::move(status).as_ready_future();
}

void ShmPeers::announce_failure(const Failure& failure) {
  own().failure.write({failure.encode()});
  runtime_.status().note_failure(failure.text);
  for (const ShmPeer& peer : peers_) {
    // A peer that has not paired with this rank could not read the failure yet.
    if (peer.block == nullptr || peer.block->slot(group_.rank()).nonce.load() != address_.nonce) {
      continue;
    }
    int no_error = 0;
    peer.block->error_flag.compare_exchange_strong(no_error, group_.rank() + 1);
  }
  own().state.store(PeerState::kFailed);
  runtime_.scheduler().on_failure();
}

void ShmPeers::announce_close() {
  {
    const std::scoped_lock lock(vote_mutex_);
    own().state.store(PeerState::kLeftGroup);
  }
  runtime_.scheduler().on_failure();
}

}  // namespace stretto::detail
