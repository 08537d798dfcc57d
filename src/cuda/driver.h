#pragma once

// The part of CUDA's driver interface that is used, declared here so that building needs no toolkit
// and importing no driver. tests/cuda/abi_check.cpp compares it with CUDA's header.

#include <array>
#include <cstddef>
#include <cstdint>

namespace stretto::detail::cuda {

struct Driver {
  using Opaque = std::array<char, 64>;
  static constexpr int kNotReady = 600;
  static constexpr int kCaptureIsImplicit = 906;
  static constexpr int kRelaxedCapture = 2;
  static constexpr unsigned kNonBlockingStream = 1;
  static constexpr unsigned kUntimedEvent = 2;
  static constexpr unsigned kPortableAndMapped = 3;
  static constexpr unsigned kWithPeerAccess = 1;

  int (*init)(unsigned flags);
  int (*error_text)(int result, const char** text);
  int (*get_device)(int* device, int index);
  int (*retain_context)(void** context, int device);
  int (*push_context)(void* context);
  int (*pop_context)(void** context);
  int (*swap_capture_mode)(int* mode);
  int (*new_stream)(void** stream, unsigned flags);
  int (*drop_stream)(void* stream);
  int (*capture_status)(void* stream, int* status, std::uint64_t* id);
  int (*wait)(void* stream, void* event, unsigned flags);
  int (*synchronize)(void* stream);
  int (*synchronize_all)();
  int (*new_event)(void** event, unsigned flags);
  int (*drop_event)(void* event);
  int (*record)(void* event, void* stream);
  int (*query)(void* event);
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
