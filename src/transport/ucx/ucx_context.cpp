#include "transport/ucx/ucx_context.h"

#include <cstdlib>
#include <filesystem>
#include <string_view>
#include <utility>
#include <vector>

#include "base/text.h"

namespace stretto::detail {
namespace {

// A TCP segment has room for a chunk and its headers.
constexpr std::size_t kSegmentBytes = kUcxChunkBytes + kKiB;

const char* users_setting(std::string_view name) { return std::getenv(cat("UCX_", name).c_str()); }

// Such as ",mlx5_0:1,mlx5_1:1".
std::string rdma_ports() {
  using std::filesystem::directory_iterator;
  std::string list;
  std::error_code none;
  for (const auto& device : directory_iterator("/sys/class/infiniband", none)) {
    for (const auto& port : directory_iterator(device.path() / "ports", none)) {
      list += cat(",", device.path().filename().string(), ":", port.path().filename().string());
    }
  }
  return list;
}

std::vector<std::pair<std::string, std::string>> own_settings(const UcxLibrary& ucx,
                                                              const std::string& interface) {
  const bool has_rdma = !rdma_ports().empty();
  std::vector<std::pair<std::string, std::string>> settings = {
      // UCX's shared memory would not report a peer's death, and Stretto has its own.
      {"TLS", has_rdma ? "ib,tcp" : "tcp"},
      {"NET_DEVICES", interface.empty() ? "all" : interface + rdma_ports()},
      // A blocking connect to a host that is down would hold up all other peers.
      {"TCP_CONN_NB", "y"},
      // A cache of registrations needs hooks in the process's mmap and munmap.
      ucx.version >= std::pair(1U, 14U) ? std::pair("RCACHE_ENABLE", "n")
                                        : std::pair("IB_REG_METHODS", "direct")};
  // Nothing else tells an idle RDMA connection that its peer has died.
  if (has_rdma) settings.emplace_back("KEEPALIVE_INTERVAL", "1s");
  if (ucx.needs_probes()) settings.emplace_back("RESOLVE_REMOTE_EP_ID", "n");
  // The two sizes must fit each other. The default of 8 KiB makes large messages 3 times as slow.
  if (users_setting("TCP_TX_SEG_SIZE") == nullptr && users_setting("TCP_RX_SEG_SIZE") == nullptr) {
    settings.emplace_back("TCP_TX_SEG_SIZE", cat(kSegmentBytes));
    settings.emplace_back("TCP_RX_SEG_SIZE", cat(kSegmentBytes));
    // Over TCP a rendezvous saves no copy, and costs a round trip.
    if (!has_rdma) settings.emplace_back("RNDV_THRESH", cat(kSegmentBytes));
  }
  return settings;
}

// Before 1.17, ucp_config_modify knows a transport's setting only without that transport's prefix.
std::string name_for_modify(const UcxLibrary& ucx, const std::string& name) {
  const bool has_prefix = name.starts_with("TCP_") || name.starts_with("IB_");
  return has_prefix && ucx.version < std::pair(1U, 17U) ? name.substr(name.find('_') + 1) : name;
}

}  // namespace

UcxContext make_ucx_context(const UcxLibrary& ucx, const std::string& interface) {
  ucp::Config* config = nullptr;
  ucx.check(ucx.api.config_read(nullptr, nullptr, &config), "read its UCX_* settings");
  const std::unique_ptr<ucp::Config, void (*)(ucp::Config*)> owner(config, ucx.api.config_release);
  for (const auto& [name, value] : own_settings(ucx, interface)) {
    if (users_setting(name) != nullptr) continue;
    ucx.check(ucx.api.config_modify(config, name_for_modify(ucx, name).c_str(), value.c_str()),
              cat("set ", name, " to ", value).c_str());
  }
  const ucp::ContextParams params;
  ucp::Context* context = nullptr;
  ucx.check(ucx.api.init_version(ucx.version.first, ucx.version.second, &params, config, &context),
            cat("start on ", describe_ucx_devices(interface)).c_str());
  return {context, ucx.api.cleanup};
}

std::string describe_ucx_devices(const std::string& interface) {
  if (const char* devices = users_setting("NET_DEVICES")) return cat("UCX_NET_DEVICES=", devices);
  return interface.empty() ? "any interface" : interface + rdma_ports();
}

}  // namespace stretto::detail
