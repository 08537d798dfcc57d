#include "collectives/rendezvous.h"

#include <bit>
#include <sstream>

#include "base/errors.h"
#include "base/host.h"
#include "sched/runtime.h"

namespace stretto::detail {
namespace {

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(const Setup& setup, std::uint64_t nonce, Offset block)
      : setup_(setup),
        nonce_(nonce),
        host_(identify_host(Settings::read(), setup.global_ranks[setup.rank]).key),
        nonces_(setup.size) {
    nonces_[setup.rank] = nonce;
    const ShmAddress address = setup.runtime->endpoint().address();
    setup.store->set(key(setup.rank), cat(kProtocol, " ", nonce, " ", address.id, " ",
                                          address.secret, " ", block, " ", setup.size, " ", host_));
  }

  std::optional<BlockAddress> look_for(int rank) override {
    const auto card = setup_.store->get(key(rank));
    if (!card) return std::nullopt;
    std::string protocol;
    ShmAddress address;
    BlockAddress sighting;
    std::istringstream in(*card);
    std::uint64_t host = 0;
    in >> protocol >> sighting.nonce >> address.id >> address.secret >> sighting.block >>
        sighting.size >> host;
    nonces_[rank] = sighting.nonce;
    sighting.elsewhere = in && protocol == kProtocol && host != host_;
    if (sighting.elsewhere && sighting.size == setup_.size) return sighting;
    if (in && protocol == kProtocol && !sighting.elsewhere) {
      const auto process = setup_.runtime->endpoint().attach(address);
      if (!process) return std::nullopt;
      sighting.process = *process;
    }
    if (sighting.process || !also_stranded(sighting.nonce)) return sighting;
    const int global_rank = setup_.global_ranks[rank];
    if (protocol != kProtocol) {
      throw Error(ErrorKind::kMismatch, cat("rank ", global_rank, " runs Stretto ", protocol,
                                            ", but this rank runs ", kProtocol));
    }
    if (sighting.elsewhere) {
      throw Error(ErrorKind::kMismatch,
                  cat("rank ", global_rank, " expects ", sighting.size, " ranks, but rank ",
                      setup_.global_ranks[setup_.rank], " expects ", setup_.size));
    }
    throw Error(ErrorKind::kSystem, cat("cannot share memory with rank ", global_rank,
                                        ": a host's ranks must run as one user"));
  }

  // A card from elsewhere may be an earlier run's. Each rank signs the set of cards that it has
  // read, which holds its own new one. So a set that all have signed has no old card in it.
  void check_hosts() override {
    if (std::ranges::count(nonces_, 0) > 0) return;
    std::uint64_t cards = 0;
    for (const std::uint64_t nonce : nonces_) cards = mix64(cards + nonce);
    const std::string key = cat("stretto/hosts/", cards, "/");
    if (std::exchange(signed_, cards) != cards) {
      signatures_ = 0;
      setup_.store->set(cat(key, setup_.rank), "1");
    }
    while (signatures_ < setup_.size && setup_.store->get(cat(key, signatures_))) ++signatures_;
    if (signatures_ == setup_.size)
      throw SeveralHosts{key};  // NOLINT(bugprone-std-exception-baseclass)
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
  std::uint64_t host_;
  std::vector<std::uint64_t> nonces_;  // On the cards last read.
  std::uint64_t signed_ = 0;
  int signatures_ = 0;
};

// For ranks that have met before. The store's server may be in a rank that has just died, and a
// child of that rank may keep its socket open, so that asking it would hang.
class BoardRendezvous final : public Rendezvous {
 public:
  BoardRendezvous(const Setup& setup, std::uint64_t nonce, Offset block)
      : setup_(setup), status_page_(setup.runtime->status_page()) {
    key_ = std::hash<std::string>()(setup.options.name);
    for (const auto& process : setup.known) key_ = mix64(key_ + process->header().id);
    std::uint32_t used = status_page_.bootstrap_entries_in_use.load();
    do {
      slot_ = std::countr_one(used);
      if (slot_ == std::ssize(status_page_.bootstrap_entries)) {
        reject("at most ", slot_, " groups can be set up at the same time");
      }
    } while (
        !status_page_.bootstrap_entries_in_use.compare_exchange_weak(used, used | 1U << slot_));
    status_page_.bootstrap_entries[slot_].write({key_ + setup.rank, nonce, block});
  }
  ~BoardRendezvous() override {
    status_page_.bootstrap_entries[slot_].write({});
    status_page_.bootstrap_entries_in_use &= ~(1U << slot_);
  }
  BoardRendezvous(const BoardRendezvous&) = delete;
  BoardRendezvous& operator=(const BoardRendezvous&) = delete;

  std::optional<BlockAddress> look_for(int rank) override {
    for (const auto& published : StatusPage::of(*setup_.known[rank]).bootstrap_entries) {
      const auto bootstrap_entry = published.read();
      if (bootstrap_entry && bootstrap_entry->key == key_ + rank) {
        return BlockAddress{setup_.known[rank], bootstrap_entry->nonce, bootstrap_entry->block,
                            setup_.size};
      }
    }
    return std::nullopt;
  }

 private:
  const Setup& setup_;
  StatusPage& status_page_;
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
