#pragma once

// The part of UCX's API that Stretto uses. It is declared here, so that a build needs no UCX.
// UCX reads only the fields that a struct's mask names, so a struct may end early here.
// tests/hosts/ucx_abi_check.cpp compares them with UCX's own header.

#include <cstddef>
#include <cstdint>

namespace stretto::detail::ucp {

// These are opaque.
struct Config {};
struct Context {};
struct Worker {};
struct Endpoint {};

enum class Status : std::int8_t { kOk = 0, kLastError = -100 };

// What a non-blocking call returns: null if it is done, an error, or else a request.
inline bool is_error(const void* result) {
  return reinterpret_cast<std::uintptr_t>(result) >=
         static_cast<std::uintptr_t>(static_cast<std::intptr_t>(Status::kLastError));
}
inline bool is_request(const void* result) { return result != nullptr && !is_error(result); }

// The defaults below are the values that Stretto always uses.

struct ContextParams {
  std::uint64_t field_mask = 0x1;
  std::uint64_t features = 0x50;  // Active messages and wake-up.
};

struct WorkerParams {
  std::uint64_t field_mask = 0x1;
  int thread_mode = 1;  // Serialised: any thread, one at a time.
};

struct EndpointParams {
  std::uint64_t field_mask = 0x7;
  const void* address = nullptr;
  int err_mode = 1;  // A peer's failure completes all requests, and calls the handler.
  void (*on_error)(void* argument, Endpoint* endpoint, Status status) = nullptr;
  void* argument = nullptr;
};

struct Arrival {
  static constexpr std::uint64_t kRendezvous = 1 << 17;

  std::uint64_t recv_attr;
};

struct HandlerParams {
  std::uint64_t field_mask = 0xf;
  unsigned id = 0;
  std::uint32_t flags = 0x1;  // The handler gets whole messages.
  Status (*handler)(void* argument, const void* header, std::size_t header_bytes, void* data,
                    std::size_t bytes, const Arrival* arrival) = nullptr;
  void* argument = nullptr;
};

struct RequestParams {
  static constexpr std::uint32_t kHasCallback = 0x6;  // And `user_data`.
  static constexpr std::uint32_t kHasFlags = 0x10;
  static constexpr std::uint32_t kOnlyAtOnce = 1 << 18;  // Or else it returns an error.
  static constexpr std::uint32_t kForceClose = 0x1;

  union Callback {
    void (*sent)(void* request, Status status, void* user_data);
    void (*received)(void* request, Status status, std::size_t bytes, void* user_data);
  };

  std::uint32_t op_attr_mask = 0;
  std::uint32_t flags = 0;
  void* request = nullptr;
  Callback callback = {};
  std::uint64_t datatype = 0;
  void* user_data = nullptr;
  void* reply_buffer = nullptr;
  int memory_type = 0;
  void* recv_info = nullptr;
  void* memh = nullptr;
};

// Each member is the function ucp_<member>.
struct Api {
  void (*get_version)(unsigned* major, unsigned* minor, unsigned* release);
  Status (*config_read)(const char* prefix, const char* file, Config** config);
  Status (*config_modify)(Config* config, const char* name, const char* value);
  void (*config_release)(Config* config);
  Status (*init_version)(unsigned major, unsigned minor, const ContextParams* params,
                         const Config* config, Context** context);
  void (*cleanup)(Context* context);

  Status (*worker_create)(Context* context, const WorkerParams* params, Worker** worker);
  void (*worker_destroy)(Worker* worker);
  Status (*worker_get_address)(Worker* worker, void** address, std::size_t* bytes);
  void (*worker_release_address)(Worker* worker, void* address);
  Status (*worker_set_am_recv_handler)(Worker* worker, const HandlerParams* params);
  unsigned (*worker_progress)(Worker* worker);
  Status (*worker_get_efd)(Worker* worker, int* descriptor);
  Status (*worker_arm)(Worker* worker);
  Status (*worker_signal)(Worker* worker);

  Status (*ep_create)(Worker* worker, const EndpointParams* params, Endpoint** endpoint);
  void* (*ep_close_nbx)(Endpoint* endpoint, const RequestParams* params);
  void* (*am_send_nbx)(Endpoint* endpoint, unsigned id, const void* header,
                       std::size_t header_bytes, const void* data, std::size_t bytes,
                       const RequestParams* params);
  void* (*am_recv_data_nbx)(Worker* worker, void* descriptor, void* data, std::size_t bytes,
                            const RequestParams* params);
  void (*request_free)(void* request);
};

#define STRETTO_UCP_FUNCTIONS(visit)                                                          \
  visit(get_version) visit(config_read) visit(config_modify) visit(config_release)            \
      visit(init_version) visit(cleanup) visit(worker_create) visit(worker_destroy)           \
          visit(worker_get_address) visit(worker_release_address)                             \
              visit(worker_set_am_recv_handler) visit(worker_progress) visit(worker_get_efd)  \
                  visit(worker_arm) visit(worker_signal) visit(ep_create) visit(ep_close_nbx) \
                      visit(am_send_nbx) visit(am_recv_data_nbx) visit(request_free)

}  // namespace stretto::detail::ucp
