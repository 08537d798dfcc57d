// Setting a group up.
//
// A rank pairs with a block by writing that block's nonce in its own slot for it, and is done when
// every rank has paired with all the others, so that none needs the store any more. A sighting may
// be left over from an earlier group under the same key. Such a block has lost its nonce, or has
// ended, or is paired with this rank's earlier block (or else this rank could not have finished
// that group), so it is passed over. A block whose set-up failed is never freed, because nobody
// knows who may still be reading it.
#include "collectives/shm_bootstrap.h"

#include <algorithm>
#include <new>
#include <thread>

#include "base/errors.h"
#include "collectives/rendezvous.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

using namespace std::chrono_literals;

class ShmBootstrap {
 public:
  ShmBootstrap(const Setup& setup, const Settings& settings)
      : setup_(setup),
        runtime_(*setup.runtime),
        timeout_(settings.timeout.value_or(limit_from(setup.options.timeout))),
        members_(setup.size),
        unreachable_(setup.size),
        elsewhere_(setup.size) {
    const std::size_t bytes = GroupBlock::bytes_for(setup.size);
    range_ = runtime_.endpoint().arena().allocate(bytes, bytes);
    own_ = new (runtime_.endpoint().self()->mapping().at(range_.offset)) GroupBlock;
    for (int rank = 0; rank < setup.size; ++rank) new (&own_->slot(rank)) GroupBlock::PeerSlot;
    const Parallel& parallel = setup.options.parallel;
    own_->resources = {Machine::read(), parallel.threads && parallel.run ? parallel.threads() : 1};
    own_->id = static_cast<std::uint64_t>(std::time(nullptr)) << 32 | random_id() >> 32;
    own_->loose_dtypes = settings.loose_dtypes;
    own_->slot(setup.rank).nonce.store(nonce_);
    own_->nonce.store(nonce_);
    members_[setup.rank] = {runtime_.endpoint().self(), own_};
  }

  PeerBlocks run() {
    try {
      wait_for_all();
    } catch (const Error& error) {
      throw withdraw(error);
    } catch (const SeveralHosts&) {
      throw;  // This block stays as it is, until the ranks on this host have found out too.
    } catch (...) {
      withdraw(Error(ErrorKind::kAborted, cat(name(setup_.rank), " gave up")));
      throw;
    }
    return {range_, std::move(members_)};
  }

 private:
  std::string name(int rank) const { return cat("rank ", setup_.global_ranks[rank]); }
  std::string where() const { return cat("group ", quote(setup_.options.name), ", set-up: "); }

  bool paired_with_me(int rank) const {
    GroupBlock* block = members_[rank].block;
    return block != nullptr && block->slot(setup_.rank).nonce.load() == nonce_;
  }

  void wait_for_all() {
    std::unique_ptr<Rendezvous> rendezvous;
    for (Duration pause = 20us;; pause = std::min<Duration>(pause * 5 / 4, kTick)) {
      try {
        if (!rendezvous) {
          rendezvous = Rendezvous::open(setup_, nonce_, range_.offset);
        }
        look_around(*rendezvous);
      } catch (const Error&) {
        throw;
      } catch (const SeveralHosts&) {
        throw;
      } catch (...) {
        // The store may have gone down with a rank, which is the better explanation.
        std::this_thread::sleep_for(kTick);
        check_peers();
        throw;
      }
      if (missing().empty()) return;
      check();
      std::this_thread::sleep_for(pause);
    }
  }

  void look_around(Rendezvous& rendezvous) {
    // Stopping at the first absent rank spares the store, but a warning has to name them all.
    const bool thorough = Clock::now() - start_ > warning_time(timeout_) / 2;
    for (int rank = 0; rank < setup_.size; ++rank) {
      if (members_[rank].block != nullptr) continue;
      const auto sighting = rendezvous.look_for(rank);
      if (!sighting && !thorough) return;
      unreachable_[rank] = sighting && !sighting->process;
      elsewhere_[rank] = sighting && sighting->elsewhere;
      if (sighting && sighting->process) pair(rank, *sighting);
    }
    if (std::ranges::count(elsewhere_, true) > 0) rendezvous.check_hosts();
    own_->found_all.store(std::ranges::all_of(members_, &Member::block));
  }

  void pair(int rank, const BlockAddress& sighting) {
    auto* block = sighting.process->mapping().at<GroupBlock>(sighting.block);
    if (block->nonce.load() != sighting.nonce) return;
    const bool same_size = sighting.size == setup_.size;
    const std::uint64_t partner = same_size ? block->slot(setup_.rank).nonce.load() : 0;
    const bool disputes = block->disputed.load() == nonce_;
    if (partner != nonce_ && !disputes) {
      const bool over =
          block->ended.load() || sighting.process->exit_state() != ExitState::kRunning;
      if (partner != 0 || over || block->nonce.load() != sighting.nonce) return;
    }
    if (same_size) {
      members_[rank] = {sighting.process, block};
      own_->slot(rank).nonce.store(sighting.nonce);
    } else if (disputes || (Clock::now() - start_ > 1s && !block->found_all.load())) {
      // The delay lets the remaining ranks pair with this one, and so learn of its failure.
      own_->disputed.store(sighting.nonce);
      throw Error(ErrorKind::kMismatch, cat(name(rank), " expects ", sighting.size, " ranks, but ",
                                            name(setup_.rank), " expects ", setup_.size));
    }
  }

  // Those that have not arrived; failing that, those that have not yet found everybody.
  std::vector<int> missing() const {
    std::vector<int> absent;
    std::vector<int> slow;
    for (int rank = 0; rank < setup_.size; ++rank) {
      if (members_[rank].block == nullptr)
        absent.push_back(rank);
      else if (!members_[rank].block->found_all.load())
        slow.push_back(rank);
    }
    // Those on other hosts have arrived, unless they are all that is missing.
    const auto is_elsewhere = [&](int rank) { return elsewhere_[rank]; };
    if (!std::ranges::all_of(absent, is_elsewhere)) std::erase_if(absent, is_elsewhere);
    return absent.empty() ? slow : absent;
  }

  const Process* process_of(int rank) const {
    return (members_[rank].process ? members_[rank].process : setup_.known[rank]).get();
  }

  // A rank that has just left may have done so because another died, which is then the cause.
  Error loss_of(int rank) const {
    for (int other = 0; other < setup_.size; ++other) {
      const Process* process = process_of(other);
      if (process != nullptr && process->exit_state() == ExitState::kKilled) rank = other;
    }
    const Process& lost = *process_of(rank);
    const int global_rank = setup_.global_ranks[rank];
    return {ErrorKind::kRankLost, cat(fate_of({global_rank}, lost.exit_state()), ". ",
                                      describe_process(lost, global_rank))};
  }

  void check_peers() const {
    for (const bool causes_only : {true, false}) {
      for (int rank = 0; rank < setup_.size; ++rank) {
        const Process* process = process_of(rank);
        GroupBlock* block = members_[rank].block;
        const ExitState exit_state =
            process != nullptr ? process->exit_state() : ExitState::kRunning;
        const auto cause = block != nullptr ? block->cause.read() : std::nullopt;
        if (!cause && exit_state == ExitState::kRunning) continue;
        if (missing().empty()) return;  // It has finished, and what it did next is its own affair.
        if (cause) {
          throw Error(static_cast<ErrorKind>(cause->kind), std::string(cause->message.view()));
        }
        if (exit_state == ExitState::kRunning || causes_only) continue;
        throw loss_of(rank);
      }
    }
  }

  void check() {
    check_peers();
    const Duration waited = Clock::now() - start_;
    if (waited >= next_interrupt_check_) {
      next_interrupt_check_ = waited + kTick;
      runtime_.hooks().check_interrupt();
    }
    if (waited >= timeout_)
      throw Error(ErrorKind::kTimeout, cat("timed out after", absence(timeout_)));
    if (waited >= warning_time(timeout_) && !std::exchange(warned_, true)) {
      warn(cat(where(), name(setup_.rank), " has spent", absence(warning_time(timeout_))));
    }
  }

  std::string absence(Duration waited) const {
    std::vector<int> ranks;
    std::string details;
    for (const int rank : missing()) {
      ranks.push_back(setup_.global_ranks[rank]);
      if (ranks.size() > 3) continue;
      if (const Process* process = process_of(rank)) {
        details += " " + describe_process(*process, ranks.back());
      } else if (unreachable_[rank]) {
        details +=
            cat(" The process that last announced itself as ", name(rank), " does not answer.");
      }
    }
    return cat(" ", seconds(waited), " waiting for ", rank_list(ranks), ".", details);
  }

  Error withdraw(const Error& cause) {
    const std::string_view text = cause.what();
    Error error(cause.kind(), text.starts_with(where()) ? std::string(text) : cat(where(), text));
    own_->cause.write({static_cast<std::uint64_t>(error.kind()), {error.what()}});
    own_->ended.store(true);
    runtime_.set_last_error(error.what());
    for (int rank = 0; rank < setup_.size; ++rank) {
      if (paired_with_me(rank)) members_[rank].block->slot(setup_.rank).released.store(true);
    }
    return error;
  }

  const Setup& setup_;
  Runtime& runtime_;
  Duration timeout_;
  std::uint64_t nonce_ = random_id();
  Clock::time_point start_ = Clock::now();
  Duration next_interrupt_check_ = kTick;
  bool warned_ = false;
  Range range_;
  GroupBlock* own_ = nullptr;
  std::vector<Member> members_;
  std::vector<bool> unreachable_;
  std::vector<bool> elsewhere_;
};

}  // namespace

std::string fate_of(const std::vector<int>& global_ranks, ExitState exit_state) {
  const char* fate = " left the group";
  if (exit_state == ExitState::kKilled) fate = " died (killed or crashed)";
  if (exit_state == ExitState::kError) fate = " exited with an error";
  if (exit_state == ExitState::kClean) fate = " exited";
  return rank_list(global_ranks) + fate;
}

PeerBlocks meet_group(const Setup& setup, const Settings& settings) {
  return ShmBootstrap(setup, settings).run();
}

}  // namespace stretto::detail
