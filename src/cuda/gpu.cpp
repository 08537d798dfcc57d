#include "base/library.h"
#include "base/system.h"
#include "cuda/device.h"
#include "cuda/driver.h"
#include "cuda/symbols.h"

namespace stretto::detail::cuda {
namespace {

const Driver& driver() {
  static const Driver loaded = [] {
    const Library library("libcuda.so.1", "CUDA tensors need");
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

// Also lets this thread ask about other work while some thread captures a graph.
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
    int device = 0;
    check_driver(driver().init(0), "start");
    check_driver(driver().get_device(&device, index), "find the GPU");
    check_driver(driver().retain_context(&context_, device), "open the GPU");
  }

  std::shared_ptr<void> new_stream() override {
    const Current current(context_);
    void* stream = nullptr;
    check_driver(driver().new_stream(&stream, Driver::kNonBlockingStream), "make a stream");
    return owned(stream, driver().drop_stream);
  }

  std::uint64_t capture_of(StreamHandle stream) override {
    const Current current(context_);
    int status = 0;
    std::uint64_t id = 0;
    const int result = driver().capture_status(stream, &status, &id);
    if (result != Driver::kCaptureIsImplicit) check_driver(result, "ask about a stream");
    return status != 0 ? id + 1 : 0;
  }

  Event record(StreamHandle stream) override {
    const Current current(context_);
    void* handle = nullptr;
    check_driver(driver().new_event(&handle, Driver::kUntimedEvent), "make an event");
    Event event = owned(handle, driver().drop_event);
    check_driver(driver().record(handle, stream), "record an event");
    return event;
  }

  void wait(StreamHandle stream, const Event& event) override {
    const Current current(context_);
    check_driver(driver().wait(stream, event.get(), 0), "wait for an event");
  }

  bool is_done(const Event& event) override {
    const Current current(context_);
    const int result = driver().query(event.get());
    if (result != Driver::kNotReady) check_driver(result, "finish its work");
    return result == 0;
  }

  void synchronize_all() override {
    const Current current(context_);
    check_driver(driver().synchronize_all(), "finish its work");
  }

  // The kernel is loaded here, because loading it later could wait for one that spins.
  std::optional<Handle> share(std::size_t bytes) override {
    const Current current(context_);
    std::call_once(loaded_, [&] {
      void* module = nullptr;
      if (kernel_image().empty() || driver().load_module(&module, kernel_image().data()) != 0)
        return;
      driver().find_kernel(&kernel_, module, "stretto_all_reduce");
    });
    if (kernel_ == nullptr) return std::nullopt;
    Handle handle = {.process = this_process()};
    const auto stream = new_stream();
    check_driver(driver().allocate(&handle.address, bytes), "allocate memory");
    check_driver(driver().fill(handle.address, 0, bytes, stream.get()), "clear memory");
    check_driver(driver().synchronize(stream.get()), "clear memory");
    return driver().export_memory(&handle.opaque, handle.address) == 0 ? std::optional(handle)
                                                                       : std::nullopt;
  }

  std::shared_ptr<void> open(const Handle& handle) override {
    if (handle.process == this_process()) return {handle.address, [](void*) {}};
    const Current current(context_);
    void* memory = nullptr;
    if (driver().import_memory(&memory, handle.opaque, Driver::kWithPeerAccess) != 0)
      return nullptr;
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

  void with_nccl(const std::function<void(const Nccl&)>& use) override {
    const Current current(context_);
    use(system_nccl());
  }

 private:
  static std::uint64_t this_process() {
    static const std::uint64_t id = random_id();
    return id;
  }

  std::shared_ptr<void> owned(void* handle, int (*drop)(void*)) const {
    return {handle, [context = context_, drop](void* self) {
              const Current current(context);
              drop(self);
            }};
  }

  void* context_ = nullptr;
  std::once_flag loaded_;
  void* kernel_ = nullptr;
};

}  // namespace

std::shared_ptr<Device> open_gpu(int index) { return std::make_shared<Gpu>(index); }

}  // namespace stretto::detail::cuda
