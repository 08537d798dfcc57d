// A backend whose all-reduce does nothing, to show what torch.distributed itself costs.
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace {

class NullBackend final : public c10d::Backend {
 public:
  NullBackend(int rank, int size) : Backend(rank, size) {}

  // NOLINTNEXTLINE(readability-const-return-type): PyTorch's signature.
  const std::string getBackendName() const override { return "null"; }
  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& /*options*/) override {
    return nullptr;
  }
};

}  // namespace

PYBIND11_MODULE(null_backend, module) {
  pybind11::class_<NullBackend, c10d::Backend, c10::intrusive_ptr<NullBackend>>(module, "Backend")
      .def(pybind11::init<int, int>());
}
