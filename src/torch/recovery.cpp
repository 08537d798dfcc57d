// How a Backend goes on with other ranks: by shrinking into a new one, or by being reconfigured.

#include <algorithm>
#include <iomanip>
#include <set>
#include <string_view>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <utility>
#include <variant>

#include "base/errors.h"
#include "base/text.h"
#include "torch/backend.h"
#include "torch/errors.h"

namespace stretto::adapter {

c10::intrusive_ptr<Backend> Backend::successor(std::shared_ptr<detail::Communicator> communicator,
                                               std::chrono::milliseconds timeout) const {
  auto backend = c10::make_intrusive<Backend>(std::move(communicator), traits_, has_global_ranks_);
  backend->setTimeout(timeout);
  return backend;
}

// PyTorch itself destroys or aborts this group afterwards, as the flags say.
c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t>& excluded,
                                                  int /*flags*/,
                                                  const c10::intrusive_ptr<Options>& options) {
  return successor(
      guarded([&] { return communicator().without({excluded.begin(), excluded.end()}); }),
      (options ? options : options_)->timeout);
}

c10::intrusive_ptr<Backend> Backend::shrink_to_survivors() {
  return successor(guarded([&] { return shared_communicator()->shrink(); }), options_->timeout);
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace {

constexpr std::string_view kHandlePrefix = "stretto:";

// A handle is "stretto:<rank>:<id>". The rank may be out of date, and only orders a set of handles.
std::string id_in(const std::string& handle) { return handle.substr(handle.rfind(':') + 1); }

std::vector<std::string> ids_by_rank(const c10d::ReconfigureOptions& options) {
  std::vector<std::string> handles = std::visit(
      [](const auto& given) { return std::vector<std::string>(given.begin(), given.end()); },
      options.handles);
  if (!std::holds_alternative<std::vector<std::string>>(options.handles))
    std::ranges::sort(handles);
  std::vector<std::string> ids;
  std::set<std::string> seen;
  for (const std::string& handle : handles) {
    if (!handle.starts_with(kHandlePrefix)) {
      detail::reject("reconfigure: ", detail::quote(detail::clean_text(handle)),
                     " is not the handle of a Stretto group");
    }
    ids.push_back(id_in(handle));
    if (!seen.insert(ids.back()).second) {
      detail::reject("reconfigure: the handle ", detail::quote(handle), " is listed twice");
    }
  }
  return ids;
}

c10::intrusive_ptr<c10d::Work> finished_work() {
  const auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(c10::IValue(std::vector<at::Tensor>()));
  return c10d::Work::create_from_future(future);
}

}  // namespace

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
  TORCH_CHECK(supportsReconfigure(), "this group was not made with enable_reconfigure=True");
  const std::scoped_lock lock(mutex_);
  return detail::cat(kHandlePrefix, std::setfill('0'), std::setw(4), rank_, ":",
                     reconfiguration_.id);
}

// The ranks meet as a new world does, through the store that the group was made with.
Backend::Handle Backend::reconfigure(const c10d::ReconfigureOptions& options) try {
  const std::string own_id = id_in(get_reconfigure_handle());
  const std::vector<std::string> ids = ids_by_rank(options);
  const auto own = std::ranges::find(ids, own_id);
  if (own == ids.end()) {
    detail::reject("reconfigure: this rank's own handle is not among the ", ids.size(), " given");
  }
  current_communicator()->close(detail::Duration(0));
  reconfiguration_.previous = nullptr;

  // Ranks that were given different lists must not meet.
  const std::string key =
      detail::cat("reconfigure/", options.uuid, "/", detail::hash_of(c10::Join(",", ids)));
  auto joined = join({.store = c10::make_intrusive<c10d::PrefixStore>(key, reconfiguration_.store),
                      .rank = static_cast<int>(own - ids.begin()),
                      .size = static_cast<int>(ids.size()),
                      .name = detail::cat(options_->group_name, ", uuid ", options.uuid),
                      .timeout = options.timeout.value_or(options_->timeout),
                      .traits = traits_});
  joined->set_timeout(detail::limit_from(options_->timeout));

  const std::scoped_lock lock(mutex_);
  rank_ = joined->rank();
  size_ = joined->size();
  global_ranks_ = joined->global_ranks();
  options_->global_ranks_in_group.assign(global_ranks_.begin(), global_ranks_.end());
  recorded_ = joined->recorded();
  sequence_ = transfers_ = 0;
  reconfiguration_.previous = std::exchange(communicator_, std::move(joined));
  named_.store(false);
  is_connected_.store(true);
  return finished_work();
} catch (const Error& error) {
  throw_to_torch(error);
}

#endif

}  // namespace stretto::adapter
