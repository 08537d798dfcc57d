#include "transport/shm/shm_transport.h"

#include <utility>

#include "transport/shm/channel.h"
#include "transport/shm/ring.h"

namespace stretto::detail {

ShmTransport::ShmTransport(Runtime& runtime, GroupState& group, ShmPeers& peers,
                           const Tuning& tuning)
    : runtime_(runtime),
      group_(group),
      peers_(peers),
      tuning_(tuning),
      kernels_(group.options().parallel, tuning.cores, tuning.grain) {
  runtime_.count_group(tuning_.oversubscription, 1);
}

ShmTransport::~ShmTransport() { runtime_.count_group(tuning_.oversubscription, -1); }

Channel& ShmTransport::channel_of(StreamId stream) {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Channel>& channel = channels_[stream];
  if (!channel) {
    // A named stream has one queue for all groups. Calls without a stream have one for each group.
    auto queue = stream != nullptr ? runtime_.queue_of(stream) : std::make_shared<TaskQueue>();
    channel = std::make_unique<Channel>(*this, stream, std::move(queue));
  }
  return *channel;
}

std::unique_ptr<Link> ShmTransport::open_link(int rank, const Tuning& /*tuning*/) {
  return std::make_unique<RingLink>(*this, rank);
}

}  // namespace stretto::detail
