#include <mutex>

#include "base/library.h"
#include "base/system.h"
#include "base/text.h"
#include "cuda/device.h"
#include "cuda/driver.h"

namespace stretto::detail::cuda {
namespace {

const Driver& driver() {
  static const Driver loaded = [] {
    const Library library("libcuda.so.1", "the CUDA kernel needs");
    Driver found{};
#define STRETTO_FIND(member, symbol) library.find(found.member, #symbol)
    STRETTO_DRIVER_SYMBOLS(STRETTO_FIND);
#undef STRETTO_FIND
    return found;
  }();
  return loaded;
}

void check_driver(int result, const char* action) {
  if (result == 0) return;
  const char* text = nullptr;
  driver().error_text(result, &text);
  throw Error(ErrorKind::kSystem,
              cat("CUDA could not ", action, ": ", text != nullptr ? text : "unknown error"));
}

// Makes a context current while it lives. It also sets the relaxed capture mode, so that this
// thread may call the driver while some thread captures a graph.
class Current {
 public:
  explicit Current(void* context) : pushed_(driver().push_context(context) == 0) {
    driver().swap_capture_mode(&mode_);
  }
  ~Current() {
    void* popped = nullptr;
    driver_.swap_capture_mode(&mode_);
    if (pushed_) driver_.pop_context(&popped);
  }
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

 private:
  const Driver& driver_ = driver();
  bool pushed_;
  int mode_ = Driver::kRelaxedCapture;
};

// It works in the device's primary context, which is PyTorch's too.
class Gpu final : public Device {
 public:
  explicit Gpu(int index) {
    check_driver(driver().init(0), "start");
    check_driver(driver().get_device(&device_, index), "find the GPU");
    check_driver(driver().retain_context(&context_, device_), "open the GPU");
  }

  std::uint64_t capture_of(StreamHandle stream) override {
    const Current current(context_);
    int status = 0;
    std::uint64_t id = 0;
    const int result = driver().capture_status(stream, &status, &id);
    if (result != Driver::kCaptureIsImplicit) check_driver(result, "ask about a stream");
    return status != 0 ? id + 1 : 0;
  }

  Handle share(std::size_t bytes) override {
    const Current current(context_);
    // The kernel is loaded now. At its first launch, loading it could wait for a peer's launch,
    // which spins until this rank's has started.
    std::call_once(loaded_, [&] { load_kernel(); });
    Handle handle = {.process = this_process()};
    check_driver(driver().get_bus_id(handle.bus_id.data(), handle.bus_id.size(), device_),
                 "identify the GPU");
    void* stream = nullptr;
    check_driver(driver().new_stream(&stream, Driver::kNonBlockingStream), "make a stream");
    const auto owner_of_stream = owned(stream, driver().drop_stream);
    check_driver(driver().allocate(&handle.address, bytes), "allocate memory");
    check_driver(driver().fill(handle.address, 0, bytes, stream), "clear memory");
    check_driver(driver().synchronize(stream), "clear memory");
    check_driver(driver().export_memory(&handle.opaque, handle.address), "share memory");
    return handle;
  }

  std::shared_ptr<void> open(const Handle& handle) override {
    const Current current(context_);
    require_atomics_on(handle.bus_id.data());
    if (handle.process == this_process()) return {handle.address, [](void*) {}};
    void* memory = nullptr;
    check_driver(driver().import_memory(&memory, handle.opaque, Driver::kWithPeerAccess),
                 "map a peer's memory");
    return owned(memory, driver().close_memory);
  }

  std::uint64_t* new_status_word() override {
    const Current current(context_);
    void* memory = nullptr;
    check_driver(driver().allocate_host(&memory, sizeof(std::uint64_t), Driver::kPortableAndMapped),
                 "map host memory");
    return new (memory) std::uint64_t(0);
  }

  void launch(const AllReduceArgs& args, int blocks, StreamHandle stream) override {
    const Current current(context_);
    void* argument = const_cast<AllReduceArgs*>(&args);
    check_driver(
        driver().launch(kernel_, blocks, 1, 1, kBlockThreads, 1, 1, 0, stream, &argument, nullptr),
        "launch a kernel");
  }

 private:
  static std::uint64_t this_process() {
    static const std::uint64_t id = random_id();
    return id;
  }

  void load_kernel() {
    if (kernel_image().empty())
      throw Error(ErrorKind::kSystem, "Stretto has no kernel, because it was built without nvcc");
    void* module = nullptr;
    check_driver(driver().load_module(&module, kernel_image().data()), "load the kernel");
    check_driver(driver().find_kernel(&kernel_, module, "stretto_all_reduce"), "find the kernel");
  }

  // The kernel's flags are atomics of system scope in a peer's memory, which CUDA guarantees only
  // over links that have this attribute, such as NVLink.
  void require_atomics_on(const char* bus_id) const {
    int peer = 0;
    check_driver(driver().find_device(&peer, bus_id), "see a peer's GPU");
    if (peer == device_) return;
    int has_atomics = 0;
    check_driver(
        driver().get_link_attribute(&has_atomics, Driver::kHasNativeAtomics, device_, peer),
        "ask about the link to a peer's GPU");
    if (has_atomics == 0) {
      throw Error(ErrorKind::kSystem,
                  cat("the link to the GPU at ", bus_id, " has no native atomics"));
    }
  }

  std::shared_ptr<void> owned(void* handle, int (*drop)(void*)) const {
    return {handle, [context = context_, drop](void* self) {
              const Current current(context);
              drop(self);
            }};
  }

  int device_ = 0;
  void* context_ = nullptr;
  std::once_flag loaded_;
  void* kernel_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_gpu(int index) { return std::make_shared<Gpu>(index); }

}  // namespace stretto::detail::cuda
