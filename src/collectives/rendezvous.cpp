#include "collectives/rendezvous.h"

#include <bit>
#include <sstream>

#include "base/errors.h"
#include "runtime/runtime.h"

namespace stretto::detail {
namespace {

// Raise the last part whenever the layout or the meaning of anything shared changes.
constexpr std::string_view kProtocol = STRETTO_VERSION "/2";

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(const Setup& setup, std::uint64_t nonce, Offset block)
      : setup_(setup), nonce_(nonce) {
    const Address address = setup.runtime->node().address();
    setup.store->set(key(setup.rank), cat(kProtocol, " ", nonce, " ", address.id, " ",
                                          address.secret, " ", block, " ", setup.size));
  }

  std::optional<Sighting> look_for(int rank) override {
    const auto card = setup_.store->get(key(rank));
    if (!card) return std::nullopt;
    std::string protocol;
    Address address;
    Sighting sighting;
    std::istringstream in(*card);
    in >> protocol >> sighting.nonce >> address.id >> address.secret >> sighting.block >>
        sighting.size;
    if (in && protocol == kProtocol) {
      const auto process = setup_.runtime->node().meet(address);
      if (!process) return std::nullopt;
      sighting.process = *process;
    }
    if (sighting.process || !also_stranded(sighting.nonce)) return sighting;
    const int global_rank = setup_.global_ranks[rank];
    if (protocol != kProtocol) {
      throw Error(ErrorKind::kMismatch, cat("rank ", global_rank, " runs Stretto ", protocol,
                                            ", but this rank runs ", kProtocol));
    }
    throw Error(ErrorKind::kSystem,
                cat("cannot share memory with rank ", global_rank,
                    ": all ranks must run on one host, as one user, in one network namespace"));
  }

 private:
  std::string key(int rank) const { return cat("stretto/", setup_.options.name, "/", rank); }

  // A card that leads nowhere may be an earlier run's. Only a live rank answers through the store.
  bool also_stranded(std::uint64_t theirs) {
    setup_.store->set(cat("stretto/stranded/", nonce_, "/", theirs), "1");
    return setup_.store->get(cat("stretto/stranded/", theirs, "/", nonce_)).has_value();
  }

  const Setup& setup_;
  std::uint64_t nonce_;
};

// For ranks that have met before. The store's server may be in a rank that has just died, and a
// child of that rank may keep its socket open, so that asking it would hang.
class BoardRendezvous final : public Rendezvous {
 public:
  BoardRendezvous(const Setup& setup, std::uint64_t nonce, Offset block)
      : setup_(setup), board_(setup.runtime->board()) {
    key_ = std::hash<std::string>()(setup.options.name);
    for (const auto& process : setup.known) key_ = scramble(key_ + process->root().id);
    std::uint32_t used = board_.invitations_in_use.load();
    do {
      slot_ = std::countr_one(used);
      if (slot_ == std::ssize(board_.invitations)) {
        reject("at most ", slot_, " groups can be set up at the same time");
      }
    } while (!board_.invitations_in_use.compare_exchange_weak(used, used | 1U << slot_));
    board_.invitations[slot_].write({key_ + setup.rank, nonce, block});
  }
  ~BoardRendezvous() override {
    board_.invitations[slot_].write({});
    board_.invitations_in_use &= ~(1U << slot_);
  }
  BoardRendezvous(const BoardRendezvous&) = delete;
  BoardRendezvous& operator=(const BoardRendezvous&) = delete;

  std::optional<Sighting> look_for(int rank) override {
    for (const auto& published : Board::of(*setup_.known[rank]).invitations) {
      const auto invitation = published.read();
      if (invitation && invitation->key == key_ + rank) {
        return Sighting{setup_.known[rank], invitation->nonce, invitation->block, setup_.size};
      }
    }
    return std::nullopt;
  }

 private:
  const Setup& setup_;
  Board& board_;
  std::uint64_t key_ = 0;
  int slot_ = 0;
};

}  // namespace

std::unique_ptr<Rendezvous> Rendezvous::open(const Setup& setup, std::uint64_t nonce,
                                             Offset block) {
  if (setup.store == nullptr) return std::make_unique<BoardRendezvous>(setup, nonce, block);
  return std::make_unique<StoreRendezvous>(setup, nonce, block);
}

}  // namespace stretto::detail
