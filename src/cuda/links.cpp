#include "cuda/links.h"

#include "record/annotation.h"
#include "sched/host_work.h"

namespace stretto::detail::cuda {

// The sender is rank 0 of a link's communicator. Each end waits to hear from the other first, so
// that a rank which never comes is named here, and NCCL is not left waiting for it.
void Links::connect(Context& context, Link& link, bool sends, int peer) {
  const Annotated hidden({.hidden = true});
  context.device->with_nccl([&](const Nccl& nccl) {
    Nccl::Id id = sends ? NcclGroup::new_id(nccl) : Nccl::Id();
    for (const bool forth : {true, false}) {
      const BufferList side = BufferList::single(&id, sizeof id);
      Call call = sends == forth ? Call({.op = Op::kSend, .root = peer}, side)
                                 : Call({.op = Op::kRecv, .root = peer}, {}, side);
      call.tag = forth ? kIdTag : kAnswerTag;
      context.control_group->run(call);
    }
    link.nccl = context.connect(id, sends ? 0 : 1, 2);
  });
}

void Links::transfer(Call call, StreamHandle current, InflightWork& work) {
  const bool sends = call.signature.op == Op::kSend;
  const int peer = std::exchange(call.signature.root, sends ? 1 : 0);
  std::shared_ptr<Link>& link = links_[{sends, peer}];
  const bool ready = link && link->last_put_off->done();
  if (!ready) refuse_capture(*work.op_in_flight);
  if (!link) link = std::make_shared<Link>(Link{context_->device->new_stream(), {}, {}});
  const auto launch = [=, context = context_, link = link,
                       start = context_->device->record(current),
                       op_in_flight = work.op_in_flight] {
    Device::Event end;
    try {
      if (!link->nccl) connect(*context, *link, sends, peer);
      context->device->wait(link->stream.get(), start);
      context->device->with_nccl(
          [&](const Nccl&) { link->nccl->enqueue(call, link->stream.get()); });
      end = context->device->record(link->stream.get());
    } catch (const Error& error) {
      context->watchdog.fail(Error(error.kind(), cat("gave up: ", error.what())));
    }
    op_in_flight->note_launch(end);
  };
  if (ready) return launch();
  const StreamId queue = intern_stream(
      cat("CUDA link ", context_->control_group->id(), sends ? " to " : " from ", peer));
  work.launch = link->last_put_off = run_on_host(context_->runtime, queue, launch);
}

}  // namespace stretto::detail::cuda
