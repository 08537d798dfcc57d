#pragma once

#include <map>

#include "cuda/context.h"

namespace stretto::detail::cuda {

// A group's sends and receives on the device. One thread uses it at a time.
class Links {
 public:
  explicit Links(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void transfer(Call call, StreamHandle current, InflightWork& work);

 private:
  // The sends to one rank, or the receives from it. With a stream and a communicator to themselves,
  // they wait for no others.
  struct Link {
    std::shared_ptr<void> stream;
    std::shared_ptr<NcclGroup> nccl;
    std::shared_ptr<Task> last_put_off;
  };

  static void connect(Context& context, Link& link, bool sends, int peer);

  std::shared_ptr<Context> context_;
  std::map<std::pair<bool, int>, std::shared_ptr<Link>> links_;
};

}  // namespace stretto::detail::cuda
