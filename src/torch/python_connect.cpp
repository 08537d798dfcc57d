#include "torch/python_connect.h"

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <exception>

#include "base/clock.h"
#include "base/system.h"
#include "base/text.h"
#include "stretto/error.h"
#include "torch/gloo_engine.h"

namespace stretto::adapter {
namespace {

// Gloo aborts the process when it cannot accept a connection. Besides one descriptor for each peer,
// a device needs some for listening and polling, and Python some for finding an address.
constexpr int kSpareDescriptors = 8;

constexpr auto kFirstAttempt = std::chrono::seconds(3);
constexpr auto kFirstAttemptPerRank = std::chrono::milliseconds(20);

void require_means_for_gloo(int size) {
  detail::require_descriptors(kGlooDevices * (size + kSpareDescriptors));
  detail::require_threads(kGlooDevices);
}

// Lets other threads have the GIL while this rank waits for its peers.
std::vector<std::string> all_gather_without_gil(const detail::AllGather& all_gather,
                                                const std::string& own) {
  const pybind11::gil_scoped_release released;
  return all_gather(own);
}

// Nothing can interrupt Gloo while it connects, and it would wait out its timeout for a rank that
// has died. So it gets a short time at first, and twice as much after each attempt in which some
// rank ran out of time. Between the attempts the ranks wait for each other, and that wait is
// supervised.
c10::intrusive_ptr<c10d::Backend> connect_in_attempts(const pybind11::object& connector,
                                                      const std::string& key,
                                                      const detail::AllGather& all_gather,
                                                      std::chrono::milliseconds timeout) {
  const auto own_address = connector.attr("address").cast<std::string>();
  const std::vector<std::string> addresses = all_gather_without_gil(all_gather, own_address);
  const auto size = static_cast<int>(addresses.size());
  detail::Duration remaining = detail::limit_from(timeout);
  detail::Duration limit = kFirstAttempt + size * kFirstAttemptPerRank;
  for (int attempt = 0;; ++attempt) {
    require_means_for_gloo(size);
    connector.attr("open_devices")(addresses, kGlooDevices);
    // A rank that is late finds the ports of its peers closed, and fails immediately. No peer
    // starts before this moment, so only a failure at least `limit` later can have that cause.
    const auto start = detail::Clock::now();
    all_gather_without_gil(all_gather, "");
    pybind11::object gloo;
    std::exception_ptr error;
    try {
      gloo = connector.attr("connect")(detail::cat(key, attempt), std::min(limit, remaining));
    } catch (const pybind11::error_already_set& failure) {
      if (!failure.matches(PyExc_Exception)) throw;  // KeyboardInterrupt or SystemExit.
      error = std::current_exception();
    }
    const bool may_retry = limit < remaining && detail::Clock::now() - start >= limit;
    // An error is raised only after this wait, which names the peer if its death was the cause.
    const auto outcomes = all_gather_without_gil(all_gather, error ? "failed" : "");
    if (error && !may_retry) std::rethrow_exception(error);
    if (std::ranges::count(outcomes, "failed") == 0) {
      return gloo.cast<c10::intrusive_ptr<c10d::Backend>>();
    }
    remaining = std::max<detail::Duration>(remaining - limit, kFirstAttempt);
    limit *= 2;
  }
}

}  // namespace

std::string own_network_address(const c10::intrusive_ptr<c10d::Store>& store,
                                const std::string& peer) {
  const pybind11::gil_scoped_acquire acquired;
  return pybind11::module_::import("stretto._hosts")
      .attr("own_address")(store, peer)
      .cast<std::string>();
}

detail::Connect connect_through_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                     int size, std::chrono::milliseconds timeout) {
  return [=](const std::string& key, const detail::AllGather& all_gather) {
    require_means_for_gloo(size);
    return gloo_engine([&] {
      const pybind11::gil_scoped_acquire acquired;
      const pybind11::object hosts = pybind11::module_::import("stretto._hosts");
      try {
        return connect_in_attempts(hosts.attr("Connector")(store, rank, size), key, all_gather,
                                   timeout);
      } catch (const pybind11::error_already_set& error) {
        if (!error.matches(hosts.attr("ConnectError"))) throw;
        throw Error(ErrorKind::kSystem, pybind11::str(error.value()));
      }
    });
  };
}

}  // namespace stretto::adapter
