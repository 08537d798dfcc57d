// Intel's oneCCL. Its settings come from the environment.
#include <oneapi/ccl.hpp>

#include <vector>

#include "library.h"

namespace bench {
namespace {

ccl::communicator connect(Team& team, ccl::shared_ptr_class<ccl::kvs>& store) {
  ccl::init();
  ccl::kvs::address_type address{};
  if (team.rank() == 0) {
    store = ccl::create_main_kvs();
    address = store->get_address();
  }
  std::vector<ccl::kvs::address_type> addresses(team.size());
  team.all_gather(&address, addresses.data(), sizeof address);
  if (team.rank() != 0) store = ccl::create_kvs(addresses[0]);
  return ccl::create_communicator(team.size(), team.rank(), store);
}

class OneCcl final : public Library {
 public:
  explicit OneCcl(Team& team) : group_(connect(team, store_)) {}

  bool supports(Op op, Type type) const override {
    return op != Op::kSendRecv && type != Type::kFloat16;
  }

  void run(const Args& args) override {
    const auto type =
        args.type == Type::kFloat32 ? ccl::datatype::float32 : ccl::datatype::bfloat16;
    constexpr auto kSum = ccl::reduction::sum;
    switch (args.op) {
      case Op::kAllReduce:
        ccl::allreduce(args.in, args.out, args.count, type, kSum, group_).wait();
        break;
      case Op::kAllGather:
        ccl::allgather(args.in, args.out, args.count, type, group_).wait();
        break;
      case Op::kReduceScatter:
        ccl::reduce_scatter(args.in, args.out, args.count, type, kSum, group_).wait();
        break;
      case Op::kAllToAll:
        ccl::alltoall(args.in, args.out, args.count, type, group_).wait();
        break;
      default:
        ccl::broadcast(args.in, args.count, type, args.root, group_).wait();
    }
  }

 private:
  ccl::shared_ptr_class<ccl::kvs> store_;
  ccl::communicator group_;
};

}  // namespace

std::unique_ptr<Library> make_library(Team& team, const std::string& /*variant*/) {
  return std::make_unique<OneCcl>(team);
}

}  // namespace bench
