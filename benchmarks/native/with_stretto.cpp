// Stretto's public C++ API. Variants: "plain"; "shared", on buffers that peers read in place.
#include <stretto/stretto.h>

#include <array>

#include "library.h"

namespace bench {
namespace {

class Stretto final : public Library {
 public:
  Stretto(Team& team, bool shared)
      : store_(team.folder()),
        group_(store_, team.rank(), team.size()),
        rank_(team.rank()),
        size_(team.size()),
        shared_(shared) {}

  bool supports(Op /*op*/, Type /*type*/) const override { return true; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return shared_ ? stretto::shared_memory(bytes) : Library::allocate(bytes);
  }

  void run(const Args& args) override {
    using stretto::DType;
    constexpr std::array kTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};
    const DType dtype = kTypes[static_cast<std::size_t>(args.type)];
    const auto one = [&](void* data) { return stretto::Buffer(data, args.count, dtype); };
    const auto all = [&](void* data) { return stretto::Buffer(data, args.count * size_, dtype); };
    switch (args.op) {
      case Op::kAllReduce:
        group_.all_reduce(one(args.in), one(args.out));
        break;
      case Op::kAllGather:
        group_.all_gather(one(args.in), all(args.out));
        break;
      case Op::kReduceScatter:
        group_.reduce_scatter(all(args.in), one(args.out));
        break;
      case Op::kAllToAll:
        group_.all_to_all(all(args.in), all(args.out));
        break;
      case Op::kBroadcast:
        group_.broadcast(one(args.in), args.root);
        break;
      case Op::kSendRecv:
        if (args.root == rank_) {
          group_.send(one(args.in), rank_ ^ 1);
        } else {
          group_.recv(one(args.out), args.root);
        }
    }
  }

 private:
  stretto::FileStore store_;
  stretto::Group group_;
  int rank_;
  int size_;
  bool shared_;
};

}  // namespace

std::unique_ptr<Library> make_library(Team& team, const std::string& variant) {
  return std::make_unique<Stretto>(team, variant == "shared");
}

}  // namespace bench
