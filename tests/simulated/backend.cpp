// "simccl", a backend for the device with the habits of NCCL. It checks nothing: ranks that differ
// get garbage, or hang. It has no tags, a send lasts until its receive, and all asynchronous calls
// share one stream. Its bytes travel through the store.
#include <ATen/ops/empty_like.h>
#include <c10/core/StreamGuard.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>
#include <vector>

#include "simulated/simulated.h"

namespace stretto::test::sim {
namespace {

using Tensors = std::vector<at::Tensor>;
using Handle = c10::intrusive_ptr<c10d::Work>;

// What one launch does on its stream. Its tensors are aliases, which own nothing.
struct Launch {
  std::vector<std::pair<std::string, at::Tensor>> sends, receives;
  std::vector<std::function<void()>> reductions;
  Tensors inputs, outputs;  // These are the program's.
  bool is_barrier = false;
};

// It is shared with the streams.
struct Wire {
  // Returns false after an abort.
  bool await(const std::string& key) {
    while (!is_aborted && !store->check({key}))
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return !is_aborted;
  }

  bool run(const Launch& launch) {
    for (const auto& [key, tensor] : launch.sends) {
      const auto* const bytes = static_cast<const std::uint8_t*>(tensor.const_data_ptr());
      std::vector<std::uint8_t> value(bytes, bytes + tensor.nbytes());
      value.push_back(0);  // A store may take an empty value for none.
      store->set(key, value);
    }
    for (const auto& [key, tensor] : launch.receives) {
      if (!await(key)) return false;
      const std::vector<std::uint8_t> value = store->get(key);
      std::copy_n(value.begin(), std::min(value.size() - 1, tensor.nbytes()),
                  static_cast<std::uint8_t*>(tensor.data_ptr()));
      if (key.starts_with("send")) store->set(key + " taken", "1");
    }
    for (const auto& reduce : launch.reductions) reduce();
    return std::ranges::all_of(launch.sends, [&](const auto& send) {
      return !send.first.starts_with("send") || await(send.first + " taken");
    });
  }

  c10::intrusive_ptr<c10d::Store> store;
  std::atomic<bool> is_aborted = false;
};

class SimWork final : public c10d::Work {
 public:
  bool isCompleted() override { return ThreadDevice::is_done(end); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override { return outcome; }
  bool hasFutureResult() const { return true; }  // NOLINT: older releases have none.

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    ThreadDevice::wait(handle_of(current_stream()), end);
    if (is_barrier) sim::synchronize(current_stream());
    stash->clear();
    return true;
  }

  ThreadDevice::Event end;
  Tensors outputs;
  std::shared_ptr<Tensors> stash;
  bool is_barrier = false;
  c10::intrusive_ptr<c10::ivalue::Future> future, outcome;
};

struct SimOptions final : c10d::Backend::Options {
  SimOptions() : Options("simccl") {}
  // NOLINTNEXTLINE: older releases have nothing to override.
  c10::intrusive_ptr<Options> clone() const { return c10::make_intrusive<SimOptions>(*this); }

  std::string flavour;
};

class SimBackend final : public c10d::Backend {
 public:
  SimBackend(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
             c10::intrusive_ptr<SimOptions> options)
      : Backend(rank, size), options_(std::move(options)) {
    wire_->store = std::move(store);
  }

  // The tests read these.
  std::vector<std::string> history;
  std::atomic<bool> has_error = false;

  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return "simccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void eagerConnectSingleDevice(at::Device /*device*/) override { history.emplace_back("connect"); }
  void abort() override { wire_->is_aborted = true; }
  void shutdown() override {
    synchronize(stream_);
    history.emplace_back("shutdown");
  }
  c10d::ErrorType getError() override {
    return has_error ? c10d::ErrorType::COMM_ERROR : c10d::ErrorType::SUCCESS;
  }
  bool supportsTensorAlloc(c10::DeviceIndex /*index*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    history.emplace_back("allocate");
    return at::empty({size}, options);
  }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override {
    history.emplace_back("split");
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    return c10::make_intrusive<SimBackend>(
        store, own - ranks.begin(), ranks.size(),
        c10::dynamic_intrusive_pointer_cast<SimOptions>(options));
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { is_coalescing_ = true; }
  Handle endCoalescing() override {
    is_coalescing_ = false;
    return start(true);
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const bool is_root = options.rootRank == rank_;
    add(is_root ? Tensors(size_, tensors[0]) : Tensors(), only(options.rootRank, tensors[0]));
    return start(options.asyncOp);
  }
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    for (const at::Tensor& each : tensors)
      add_reduction(Tensors(size_, each), each, options.reduceOp);
    return start(options.asyncOp);
  }
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  Handle allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    add(Tensors(size_, inputs[0]), outputs[0]);
    return start(options.asyncOp);
  }
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    add(Tensors(size_, input), parts_of(output, {}));
    return start(options.asyncOp);
  }
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override {
    for (std::size_t i = 0; i < inputs.size(); ++i)
      add(Tensors(size_, inputs[i]), parts_of(outputs[i], {}));
    return start(options.asyncOp);
  }
  Handle scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                 const c10d::ScatterOptions& options) override {
    add(inputs.empty() ? Tensors() : inputs[0], only(options.rootRank, outputs[0]));
    return start(options.asyncOp);
  }
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    add_reduction(parts_of(input, {}), output, options.reduceOp);
    return start(options.asyncOp);
  }
  Handle alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override {
    add(parts_of(input, input_splits), parts_of(output, output_splits));
    return start(options.asyncOp);
  }
  Handle barrier(const c10d::BarrierOptions& options) override {
    history.emplace_back("barrier");
    add({}, {});
    launch_.is_barrier = true;
    const Handle work = start(true);
    if (!options.asyncOp) work->wait();
    return options.asyncOp ? work : nullptr;
  }
  Handle send(Tensors& tensors, int peer, int /*tag*/) override {
    launch_.sends.emplace_back(key_of_transfer(rank_, peer, sent_[peer]++),
                               use(tensors[0], launch_.inputs));
    return start(true);
  }
  Handle recv(Tensors& tensors, int peer, int /*tag*/) override {
    launch_.receives.emplace_back(key_of_transfer(peer, rank_, received_[peer]++),
                                  use(tensors[0], launch_.outputs));
    return start(true);
  }

 private:
  static std::string key_of_transfer(int from, int to, int number) {
    return c10::str("send ", number, " ", from, " ", to);
  }

  static at::Tensor use(const at::Tensor& tensor, Tensors& owners) {
    if (!tensor.defined()) return at::empty({0});
    if (tensor.is_cpu()) return tensor;
    TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
    if (owners.empty() || !owners.back().is_same(tensor)) owners.push_back(tensor);
    return alias_on_cpu(tensor);
  }

  Tensors only(int64_t rank, const at::Tensor& tensor) const {
    Tensors tensors(size_);
    tensors.at(rank) = tensor;
    return tensors;
  }

  Tensors parts_of(const at::Tensor& tensor, const std::vector<int64_t>& splits) const {
    TORCH_CHECK_VALUE(tensor.is_contiguous(), "Tensors must be contiguous");
    return splits.empty() ? tensor.view({size_, -1}).unbind() : tensor.split_with_sizes(splits);
  }

  // Every rank sends every other something, so that none finishes before all have begun.
  void add(Tensors to_peers, Tensors from_peers) {
    to_peers.resize(size_);
    from_peers.resize(size_);
    ++collectives_;
    for (int peer = 0; peer < size_; ++peer) {
      launch_.sends.emplace_back(c10::str(collectives_, " ", rank_, " ", peer),
                                 use(to_peers[peer], launch_.inputs));
      launch_.receives.emplace_back(c10::str(collectives_, " ", peer, " ", rank_),
                                    use(from_peers[peer], launch_.outputs));
    }
  }

  void add_reduction(const Tensors& to_peers, const at::Tensor& output, const c10d::ReduceOp& op) {
    const at::Tensor parts = at::zeros({size_, output.numel()}, at::TensorOptions(output.dtype()));
    add(to_peers, parts.unbind());
    launch_.reductions.emplace_back([parts, out = use(output, launch_.outputs), op = op.op_] {
      const at::Tensor folded = op == c10d::ReduceOp::MAX   ? parts.amax(0)
                                : op == c10d::ReduceOp::AVG ? parts.mean(0)
                                                            : parts.sum(0);
      out.copy_(folded.view_as(out));
    });
  }

  Handle start(bool async) {
    TORCH_CHECK_WITH(DistBackendError, !has_error, "simccl's network is down");
    if (is_coalescing_) return nullptr;
    Launch launch = std::exchange(launch_, {});
    const auto work = c10::make_intrusive<SimWork>();
    work->outputs = std::exchange(launch.outputs, {});
    work->stash = std::make_shared<Tensors>(std::exchange(launch.inputs, {}));
    work->stash->insert(work->stash->end(), work->outputs.begin(), work->outputs.end());
    work->is_barrier = launch.is_barrier;
    work->outcome = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
    if (async)
      ThreadDevice::wait(handle_of(stream_), ThreadDevice::record(handle_of(current_stream())));
    const c10::StreamGuard guard(async ? stream_ : current_stream());
    enqueue([wire = wire_, launch, outcome = work->outcome] {
      using c10d::WorkResult;
      const WorkResult result = wire->run(launch) ? WorkResult::SUCCESS : WorkResult::COMM_ERROR;
      outcome->markCompleted(static_cast<int64_t>(result));
    });
    std::erase_if(stashes_, [](const auto& entry) { return ThreadDevice::is_done(entry.first); });
    if (!async) return nullptr;
    work->end = ThreadDevice::record(handle_of(stream_));
    stashes_.emplace_back(work->end, work->stash);
    work->future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{kDevice});
    work->future->markCompleted(work->outputs);
    return work;
  }

  c10::intrusive_ptr<SimOptions> options_;
  std::shared_ptr<Wire> wire_ = std::make_shared<Wire>();
  c10::Stream stream_ = new_stream();
  Launch launch_;
  bool is_coalescing_ = false;
  int collectives_ = 0;
  std::map<int, int> sent_, received_;
  std::vector<std::pair<ThreadDevice::Event, std::shared_ptr<Tensors>>> stashes_;
};

}  // namespace

void bind_backend(pybind11::module_& module) {
  namespace py = pybind11;
  py::class_<SimOptions, c10d::Backend::Options, c10::intrusive_ptr<SimOptions>>(module, "Options")
      .def(py::init([] { return c10::make_intrusive<SimOptions>(); }))
      .def("__deepcopy__", [](const SimOptions& self,
                              const py::dict&) { return c10::make_intrusive<SimOptions>(self); })
      .def_readwrite("flavour", &SimOptions::flavour);
  py::class_<SimBackend, c10d::Backend, c10::intrusive_ptr<SimBackend>>(module, "Backend")
      .def_property_readonly("options", &SimBackend::getBackendOptions)
      .def_readonly("history", &SimBackend::history)
      .def("break_down", [](SimBackend& self) { self.has_error = true; })
      .def("perform_nocolor_split",
           [](SimBackend& self, const py::object&) { self.history.emplace_back("no colour"); });
  module.def("make_backend", [](const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                const c10::intrusive_ptr<SimOptions>& options) {
    return c10::make_intrusive<SimBackend>(store, rank, size, options);
  });
}

}  // namespace stretto::test::sim
