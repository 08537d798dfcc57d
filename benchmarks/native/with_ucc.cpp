// UCC, through its own API.
#include <ucc/api/ucc.h>

#include <stdexcept>

#include "library.h"

namespace bench {
namespace {

void check(ucc_status_t status) {
  if (status < 0) throw std::runtime_error(ucc_status_string(status));
}

ucc_oob_coll_t out_of_band(Team& team) {
  return {.allgather =
              [](void* in, void* out, size_t bytes, void* context, void** request) {
                static_cast<Team*>(context)->all_gather(in, out, bytes);
                *request = context;
                return UCC_OK;
              },
          .req_test = [](void*) { return UCC_OK; },
          .req_free = [](void*) { return UCC_OK; },
          .coll_info = &team,
          .n_oob_eps = static_cast<uint32_t>(team.size()),
          .oob_ep = static_cast<uint32_t>(team.rank())};
}

class Ucc final : public Library {
 public:
  explicit Ucc(Team& team) : size_(team.size()) {
    ucc_lib_config_h library_config = nullptr;
    ucc_lib_params_t library_params{};
    library_params.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    library_params.thread_mode = UCC_THREAD_SINGLE;
    ucc_lib_h library = nullptr;
    check(ucc_lib_config_read(nullptr, nullptr, &library_config));
    check(ucc_init(&library_params, library_config, &library));

    ucc_context_config_h context_config = nullptr;
    ucc_context_params_t context_params{};
    context_params.mask = UCC_CONTEXT_PARAM_FIELD_OOB;
    context_params.oob = out_of_band(team);
    check(ucc_context_config_read(library, nullptr, &context_config));
    check(ucc_context_create(library, &context_params, context_config, &context_));

    ucc_team_params_t team_params{};
    team_params.mask = UCC_TEAM_PARAM_FIELD_OOB;
    team_params.oob = out_of_band(team);
    check(ucc_team_create_post(&context_, 1, &team_params, &team_));
    complete([&] { return ucc_team_create_test(team_); });
  }

  bool supports(Op op, Type type) const override {
    return op != Op::kSendRecv && type != Type::kFloat16;
  }

  void run(const Args& args) override {
    const ucc_datatype_t type = args.type == Type::kFloat32 ? UCC_DT_FLOAT32 : UCC_DT_BFLOAT16;
    const bool in_has_all = args.op == Op::kReduceScatter || args.op == Op::kAllToAll;
    const bool out_has_all = args.op == Op::kAllGather || args.op == Op::kAllToAll;
    constexpr ucc_coll_type_t kTypes[] = {UCC_COLL_TYPE_ALLREDUCE, UCC_COLL_TYPE_ALLGATHER,
                                          UCC_COLL_TYPE_REDUCE_SCATTER, UCC_COLL_TYPE_ALLTOALL,
                                          UCC_COLL_TYPE_BCAST};
    ucc_coll_args_t call{};
    call.mask = UCC_COLL_ARGS_FIELD_FLAGS;
    call.flags = args.op == Op::kAllReduce ? UCC_COLL_ARGS_FLAG_IN_PLACE : 0;
    call.coll_type = kTypes[static_cast<int>(args.op)];
    call.src.info = {args.in, args.count * (in_has_all ? size_ : 1), type, UCC_MEMORY_TYPE_HOST};
    call.dst.info = {args.out, args.count * (out_has_all ? size_ : 1), type, UCC_MEMORY_TYPE_HOST};
    call.op = UCC_OP_SUM;
    call.root = args.root;
    ucc_coll_req_h request = nullptr;
    check(ucc_collective_init(&call, &request, team_));
    check(ucc_collective_post(request));
    complete([&] { return ucc_collective_test(request); });
    check(ucc_collective_finalize(request));
  }

 private:
  template <class Test>
  void complete(Test test) {
    ucc_status_t status = test();
    for (; status > 0; status = test()) ucc_context_progress(context_);
    check(status);
  }

  int size_;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
};

}  // namespace

std::unique_ptr<Library> make_library(Team& team, const std::string& /*variant*/) {
  return std::make_unique<Ucc>(team);
}

}  // namespace bench
