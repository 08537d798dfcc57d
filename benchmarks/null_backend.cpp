// A backend whose calls do nothing, to show what torch.distributed itself costs.
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace {

using Handle = c10::intrusive_ptr<c10d::Work>;
using Tensors = std::vector<at::Tensor>;

class FinishedWork final : public c10d::Work {
 public:
  explicit FinishedWork(Tensors tensors) : tensors_(std::move(tensors)) {}

  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(tensors_);
    return future;
  }

 private:
  Tensors tensors_;
};

class NullBackend final : public c10d::Backend {
 public:
  NullBackend(int rank, int size) : Backend(rank, size) {}

  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return "null"; }
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return options.asyncOp ? c10::make_intrusive<FinishedWork>(tensors) : nullptr;
  }
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& /*options*/) override {
    return c10::make_intrusive<FinishedWork>(tensors);
  }
  Handle send(Tensors& tensors, int /*peer*/, int /*tag*/) override {
    return c10::make_intrusive<FinishedWork>(tensors);
  }
  Handle recv(Tensors& tensors, int /*peer*/, int /*tag*/) override {
    return c10::make_intrusive<FinishedWork>(tensors);
  }
};

}  // namespace

PYBIND11_MODULE(null_backend, module) {
  pybind11::class_<NullBackend, c10d::Backend, c10::intrusive_ptr<NullBackend>>(module, "Backend")
      .def(pybind11::init<int, int>());
}
