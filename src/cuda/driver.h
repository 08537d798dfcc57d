#pragma once

// The part of CUDA's driver interface that is used, declared here so that building needs no toolkit
// and importing no driver. tests/cuda/abi_check.cpp compares it with CUDA's header.

#include <array>
#include <cstddef>
#include <cstdint>

namespace stretto::detail::cuda {

struct Driver {
  using Opaque = std::array<char, 64>;
  static constexpr int kCaptureIsImplicit = 906;
  static constexpr int kRelaxedCapture = 2;
  static constexpr unsigned kNonBlockingStream = 1;
  static constexpr unsigned kPortableAndMapped = 3;
  static constexpr unsigned kWithPeerAccess = 1;
  static constexpr int kHasNativeAtomics = 3;

  int (*init)(unsigned flags);
  int (*error_text)(int result, const char** text);
  int (*get_device)(int* device, int index);
  int (*get_bus_id)(char* id, int bytes, int device);
  int (*find_device)(int* device, const char* bus_id);
  int (*get_link_attribute)(int* value, int attribute, int from, int to);
  int (*retain_context)(void** context, int device);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*swap_capture_mode)(int* mode);
  int (*new_stream)(void** stream, unsigned flags);
  int (*drop_stream)(void* stream);
  int (*capture_status)(void* stream, int* status, std::uint64_t* id);
  int (*synchronize)(void* stream);
  int (*allocate)(void** memory, std::size_t bytes);
  int (*fill)(void* memory, unsigned char value, std::size_t bytes, void* stream);
  int (*allocate_host)(void** memory, std::size_t bytes, unsigned flags);
  int (*export_memory)(Opaque* handle, void* memory);
  int (*import_memory)(void** memory, Opaque handle, unsigned flags);
  int (*close_memory)(void* memory);
  int (*load_module)(void** module, const void* image);
  int (*find_kernel)(void** kernel, void* module, const char* name);
  int (*launch)(void* kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                unsigned, unsigned shared_bytes, void* stream, void** arguments, void** extra);
};

}  // namespace stretto::detail::cuda

// Each member of Driver, with its symbol.
#define STRETTO_DRIVER_SYMBOLS(visit)                          \
  visit(init, cuInit);                                         \
  visit(error_text, cuGetErrorString);                         \
  visit(get_device, cuDeviceGet);                              \
  visit(get_bus_id, cuDeviceGetPCIBusId);                      \
  visit(find_device, cuDeviceGetByPCIBusId);                   \
  visit(get_link_attribute, cuDeviceGetP2PAttribute);          \
  visit(retain_context, cuDevicePrimaryCtxRetain);             \
  visit(push_context, cuCtxPushCurrent_v2);                    \
  visit(pop_context, cuCtxPopCurrent_v2);                      \
  visit(swap_capture_mode, cuThreadExchangeStreamCaptureMode); \
  visit(new_stream, cuStreamCreate);                           \
  visit(drop_stream, cuStreamDestroy_v2);                      \
  visit(capture_status, cuStreamGetCaptureInfo);               \
  visit(synchronize, cuStreamSynchronize);                     \
  visit(allocate, cuMemAlloc_v2);                              \
  visit(fill, cuMemsetD8Async);                                \
  visit(allocate_host, cuMemHostAlloc);                        \
  visit(export_memory, cuIpcGetMemHandle);                     \
  visit(import_memory, cuIpcOpenMemHandle_v2);                 \
  visit(close_memory, cuIpcCloseMemHandle);                    \
  visit(load_module, cuModuleLoadData);                        \
  visit(find_kernel, cuModuleGetFunction);                     \
  visit(launch, cuLaunchKernel)
