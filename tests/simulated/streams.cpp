// The device's streams and events, behind PyTorch's generic interface.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "simulated/simulated.h"

namespace stretto::test::sim {
namespace {

// It is never destroyed, since a test may leave a stream stuck.
struct Streams {
  Timing timing;
  std::shared_ptr<ThreadDevice> device;
  std::mutex mutex;
  std::vector<void*> handles;  // By the stream's id.
};
Streams& streams = *new Streams;
thread_local c10::StreamId current_id = 0;

c10::Stream stream_with(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

std::vector<void*> all_handles() {
  const std::scoped_lock lock(streams.mutex);
  return streams.handles;
}

// As in CUDA, an event may be recorded again while another thread asks about it.
class Event {
 public:
  void set(ThreadDevice::Event latest) {
    const std::scoped_lock lock(mutex_);
    latest_ = std::move(latest);
  }
  static ThreadDevice::Event latest_of(void* event) {
    auto& self = *static_cast<Event*>(event);
    const std::scoped_lock lock(self.mutex_);
    return self.latest_;
  }

 private:
  std::mutex mutex_;
  ThreadDevice::Event latest_;
};

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kPrivateUse1; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device /*device*/) const override { return kDevice; }
  void setDevice(c10::Device /*device*/) const override {}
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  c10::Stream getStream(c10::Device /*device*/) const override { return current_stream(); }
  c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream_with(0); }
  c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return new_stream();
  }
  c10::Stream getStreamFromGlobalPool(c10::Device /*device*/, bool is_high) const override {
    if (is_high) return new_stream();
    static const std::array pool = {new_stream(), new_stream()};
    static std::atomic<std::size_t> taken = 0;
    return pool.at(taken++ % pool.size());
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_with(std::exchange(current_id, stream.id()));
  }
  void* getStreamNativeHandle(const c10::Stream stream) const override { return handle_of(stream); }
  // NOLINTNEXTLINE: 2.11 has nothing to override.
  bool isStreamCapturing(const c10::Stream& stream) const {
    return device()->capture_of(handle_of(stream)) != 0;
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(const c10::DeviceIndex /*index*/) const override {
    for (void* handle : all_handles()) ThreadDevice::synchronize(ThreadDevice::record(handle));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex /*index*/,
              const c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    static_cast<Event*>(*event)->set(ThreadDevice::record(handle_of(stream)));
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) ThreadDevice::wait(handle_of(stream), Event::latest_of(event));
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || ThreadDevice::is_done(Event::latest_of(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) ThreadDevice::synchronize(Event::latest_of(event));
  }
  double elapsedTime(void* first, void* second, const c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "both events must have completed");
    const auto between = Event::latest_of(second)->load() - Event::latest_of(first)->load();
    return std::chrono::duration<double, std::milli>(between).count();
  }
};

}  // namespace

void start_device(const Timing& timing) {
  streams.timing = timing;
  streams.device = std::make_shared<ThreadDevice>(timing.one_queue);
  streams.handles = {streams.device->new_stream(timing.lag_of_default_stream)};
  static const c10::impl::DeviceGuardImplRegistrar registered(c10::kPrivateUse1, new Guard);
}

const std::shared_ptr<ThreadDevice>& device() { return streams.device; }

c10::Stream current_stream() { return stream_with(current_id); }

c10::Stream new_stream() {
  const std::scoped_lock lock(streams.mutex);
  streams.handles.push_back(streams.device->new_stream(streams.timing.lag_of_other_streams));
  return stream_with(std::ssize(streams.handles) - 1);
}

void* handle_of(c10::Stream stream) {
  const std::scoped_lock lock(streams.mutex);
  return streams.handles.at(stream.id());
}

void synchronize(c10::Stream stream) {
  ThreadDevice::synchronize(ThreadDevice::record(handle_of(stream)));
}

}  // namespace stretto::test::sim
