// The hooks that announce a group's calls to the watcher. They never throw.
#include <algorithm>
#include <list>
#include <optional>
#include <stdexcept>

#include "base/system.h"
#include "torch/device_streams.h"
#include "torch/observer.h"
#include "torch/releases.h"
#include "torch/watch.h"
#include "torch/watched_call.h"

namespace stretto::adapter {

#ifdef C10D_BACKEND_HAS_HOOKS

namespace {

// PyTorch's own hooks count up from zero.
constexpr std::int64_t kHookId = 0x5374726574746f;

// The group owns it, through its hooks.
class GroupHooks {
 public:
  GroupHooks(const c10d::ProcessGroup& group, const std::string& id,
             const std::vector<WatchedBackend>& backends, std::shared_ptr<CallEnds> ends)
      : rank_(group.getRank()), size_(group.getSize()), ends_(std::move(ends)) {
    for (const WatchedBackend& backend : backends) {
      Route& route = routes_.emplace_back(ends_, id, backend.info);
      for (const c10::Device device : backend.devices) route.devices.push_back(device.type());
    }
    // This is where torch.distributed.barrier goes.
    for (const c10::Device device : group.getDeviceTypes()) {
      if (!device.is_cpu()) barrier_device_ = device.type();
    }
  }

  void before(const c10d::PreHookArgs& arguments) {
    unless_broken([&] { announce(arguments); });
  }
  void after(const c10d::PostHookArgs& arguments) {
    unless_broken([&] { observe(arguments); });
  }

 private:
  struct Route : Observer {
    using Observer::Observer;
    std::vector<c10::DeviceType> devices;
  };

  // A call between its two hooks. If the backend throws, the second one never comes.
  struct Announced {
    const GroupHooks* hooks;
    std::int64_t id;
    Route* route;
    Observer::Announced call;
  };
  static std::vector<Announced>& announced_on_this_thread() {
    thread_local std::vector<Announced> calls;
    return calls;
  }

  template <class Body>
  void unless_broken(Body body) {
    if (fork_.in_child() || ends_->log().is_closed()) return;
    try {
      body();
    } catch (const std::exception& error) {
      ends_->log().give_up(error.what());
    }
  }

  Route* route_for(c10::DeviceType device) {
    const auto serves = [&](const Route& route) {
      return std::ranges::count(route.devices, device) > 0;
    };
    const auto route = std::ranges::find_if(routes_, serves);
    return route != routes_.end() ? &*route : nullptr;
  }

  void announce(const c10d::PreHookArgs& arguments) {
    constexpr std::size_t kMaxAnnounced = 16;
    const std::optional<detail::Op> op = op_of(arguments.name);
    const auto& tensors =
        arguments.input_tensors.empty() ? arguments.output_tensors : arguments.input_tensors;
    const bool has_tensor = !tensors.empty() && op != detail::Op::kBarrier;
    if (!op || (!has_tensor && op != detail::Op::kBarrier)) return;
    const c10::DeviceType device_type =
        has_tensor ? tensors[0].device().type()
                   : device_of_barrier(arguments).value_or(barrier_device_);
    Route* const route = route_for(device_type);
    if (route == nullptr) return;

    auto call = announcement_of(
        {*op, arguments.input_tensors, arguments.output_tensors, static_cast<int>(arguments.root)},
        rank_, size_);
    call.is_blocking = !arguments.async_op;
    call.is_on_device = device_type != c10::kCPU;
    std::optional<c10::Stream> stream;
    if (call.is_on_device && has_tensor) {
      stream = current_stream_on(tensors[0].device());
      if (stream->is_capturing()) return route->note_captured_call();
    }
    const auto made = route->announce(std::move(call), stream);
    if (!made) return;
    std::vector<Announced>& announced = announced_on_this_thread();
    if (announced.size() == kMaxAnnounced) announced.erase(announced.begin());
    announced.push_back({this, arguments.op_id, route, *made});
  }

  void observe(const c10d::PostHookArgs& arguments) {
    std::vector<Announced>& announced = announced_on_this_thread();
    const auto is_this_call = [&](const Announced& each) {
      return each.hooks == this && each.id == arguments.op_id;
    };
    // A refused call of a destroyed group may have the same key, but is older.
    const auto found = std::find_if(announced.rbegin(), announced.rend(), is_this_call);
    if (found == announced.rend()) return;
    const Announced call = std::move(*found);
    announced.erase(std::prev(found.base()), announced.end());
    call.route->observe(call.call, arguments.work);
  }

  int rank_;
  int size_;
  std::shared_ptr<CallEnds> ends_;
  std::list<Route> routes_;
  c10::DeviceType barrier_device_ = c10::kCPU;
  detail::ForkGuard fork_;
};

}  // namespace

void add_watch_hooks(c10d::ProcessGroup& group, const std::string& id,
                     const std::vector<WatchedBackend>& backends,
                     const std::shared_ptr<CallEnds>& ends) {
  const auto hooks = std::make_shared<GroupHooks>(group, id, backends, ends);
  group.registerPreHook(kHookId, [hooks](const c10d::PreHookArgs& call) { hooks->before(call); });
  group.registerPostHook(kHookId, [hooks](const c10d::PostHookArgs& call) { hooks->after(call); });
}

#else

void add_watch_hooks(c10d::ProcessGroup& /*group*/, const std::string& /*id*/,
                     const std::vector<WatchedBackend>& /*backends*/,
                     const std::shared_ptr<CallEnds>& /*ends*/) {
  throw std::runtime_error("this PyTorch has no hooks");
}

#endif

}  // namespace stretto::adapter
