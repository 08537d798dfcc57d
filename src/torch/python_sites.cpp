// Finds the site of each call, in well under a microsecond once it has been seen.
#include <pybind11/pybind11.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <unordered_map>

#include "base/numbers.h"
#include "torch/backward.h"
#include "torch/per_process.h"
#include "torch/python_frames.h"
#include "torch/sites.h"

namespace stretto::adapter {
namespace {

using detail::Issuer;

// The search for a site's caller ends this many frames further out.
constexpr int kMaxFramesToCaller = 16;
constexpr std::size_t kMaxCached = 8192;

std::atomic<unsigned long> python_main_thread = 0;

// The names of the living threads that have made calls.
struct ThreadNames {
  std::mutex mutex;
  std::map<unsigned long, std::string> names;
};

std::string look_up_thread_name() {
  if (PyGILState_GetThisThreadState() == nullptr || Py_IsInitialized() == 0)
    return detail::name_of_this_thread();
  const pybind11::gil_scoped_acquire gil;
  try {
    std::string name =
        pybind11::module_::import("stretto._threads").attr("own_name")().cast<std::string>();
    return name.empty() ? detail::name_of_this_thread() : name;
  } catch (const pybind11::error_already_set&) {
    return detail::name_of_this_thread();
  }
}

struct FoundLine {
  detail::SourceLine line() const {
    return code != nullptr ? code->line_at(offset) : detail::SourceLine();
  }

  const Code* code = nullptr;
  std::ptrdiff_t offset = 0;
};

struct FoundSite {
  FoundLine place;  // If no frame is the user's, it is the outermost one in PyTorch.
  FoundLine caller;
  Issuer issuer = Issuer::kProgram;
  bool is_in_backward = false;  // The innermost frame has entered the autograd engine.
};

// `code_of(frame)` returns the frame's Code, or null.
template <class CodeOf>
FoundSite find_site(const FrameReader& reader, const PyThreadState* thread, CodeOf code_of) {
  FoundSite found;
  int frames_left = kMaxFrames;
  for (auto frame = reader.innermost(thread); frame && frames_left-- > 0;
       frame = reader.outer(*frame)) {
    const Code* const code = code_of(*frame);
    if (code == nullptr || code->origin == Code::Origin::kPlumbing) continue;
    if (found.place.code != nullptr && found.place.code->is_users()) {
      if (!code->is_users()) continue;
      found.caller = {code, frame->offset()};
      break;
    }
    if (found.place.code == nullptr) found.is_in_backward = code->runs_backward;
    found.place = {code, frame->offset()};
    if (code->is_users()) frames_left = kMaxFramesToCaller;
    if (found.issuer == Issuer::kProgram || code->issuer == Issuer::kDdpConstructor)
      found.issuer = code->issuer;
  }
  return found;
}

std::string_view bytes_of_text(PyObject* text) {
  return {static_cast<const char*>(PyUnicode_DATA(text)),
          static_cast<std::size_t>(PyUnicode_GET_LENGTH(text)) * PyUnicode_KIND(text)};
}

// One thread's memory of the code and the sites that it has seen.
class SiteCache {
 public:
  ~SiteCache() {
    const std::scoped_lock lock(per_process<ThreadNames>().mutex);
    per_process<ThreadNames>().names.erase(pthread_self());
  }

  CallOrigin origin() {
    if (codes_.size() + sites_.size() > kMaxCached) forget();
    const FrameReader reader = FrameReader::for_own_thread();
    FoundSite found = find_site(reader, PyGILState_GetThisThreadState(),
                                [&](const Frame& frame) { return code_of(reader, frame); });
    const bool comes_from_cpp = found.place.code == nullptr || found.is_in_backward;
    if (comes_from_cpp && is_where_ddp_reduces()) found.issuer = Issuer::kDdp;
    if (found.place.code == nullptr || !found.place.code->is_users()) {
      if (const auto of_main = origin_in_main_thread(found.issuer)) return *of_main;
    }
    if (found.place.code == nullptr) return {};
    auto key = static_cast<std::uint64_t>(found.issuer);
    for (const FoundLine& each : {found.place, found.caller}) {
      key = detail::mix64(detail::mix64(key + reinterpret_cast<std::uintptr_t>(each.code)) +
                          each.offset);
    }
    const auto [site, is_new] = sites_.try_emplace(key);
    if (is_new)
      site->second =
          intern_site(found.place.line(), found.caller.line(), thread_name(), found.issuer);
    return {site->second, found.issuer};
  }

 private:
  // A code object may be freed, and another one be made in its place. So an entry keeps what it was
  // made from, and counts only while the object still says the same.
  struct CachedCode {
    std::string file;
    std::string function;
    std::optional<Code> code;
  };

  void forget() {
    codes_.clear();
    sites_.clear();
  }

  const Code* code_of(const FrameReader& reader, const Frame& frame) {
    if (frame.code == nullptr || frame.code->ob_base.ob_base.ob_type != &PyCode_Type)
      return nullptr;
    const std::string_view file = bytes_of_text(frame.code->co_filename);
    const std::string_view function = bytes_of_text(frame.code->co_qualname);
    const std::string_view lines(PyBytes_AS_STRING(frame.code->co_linetable),
                                 PyBytes_GET_SIZE(frame.code->co_linetable));
    const auto [entry, is_new] = codes_.try_emplace(frame.code);
    CachedCode& cached = entry->second;
    const auto has_same_lines = [&](const Code& code) {
      return code.first_line == frame.code->co_firstlineno &&
             (!code.is_users() || code.line_table == lines);
    };
    const bool is_same = !is_new && cached.function == function && cached.file == file &&
                         (!cached.code || has_same_lines(*cached.code));
    if (!is_same) {
      if (cached.code) sites_.clear();
      cached = {std::string(file), std::string(function), reader.code_of(frame)};
    }
    return cached.code ? &*cached.code : nullptr;
  }

  // Autograd runs a GPU's part of backward on a thread of its own. It is looked up once a backward.
  std::optional<CallOrigin> origin_in_main_thread(Issuer issuer) {
    const int backward = current_backward();
    if (backward < 0 || pthread_self() == main_thread_id()) return std::nullopt;
    if (std::exchange(backward_, backward) != backward) origins_in_backward_.clear();
    const auto [origin, is_new] = origins_in_backward_.try_emplace(issuer);
    if (!is_new) return origin->second;
    const FrameReader reader = FrameReader::for_any_thread();
    std::deque<std::optional<Code>> codes;
    for (const auto& [state, id] : reader.threads()) {
      if (id != main_thread_id()) continue;
      const FoundSite found = find_site(reader, state, [&](const Frame& frame) {
        const auto& code = codes.emplace_back(reader.code_of(frame));
        return code ? &*code : nullptr;
      });
      if (!found.is_in_backward) break;
      origin->second = {intern_site(found.place.line(), found.caller.line(), "", issuer), issuer,
                        id};
    }
    return origin->second;
  }

  std::string thread_name() {
    if (pthread_self() == main_thread_id()) return "";
    if (name_.empty()) {
      name_ = look_up_thread_name();
      const std::scoped_lock lock(per_process<ThreadNames>().mutex);
      per_process<ThreadNames>().names[pthread_self()] = name_;
    }
    return name_;
  }

  std::unordered_map<const PyCodeObject*, CachedCode> codes_;
  std::unordered_map<std::uint64_t, detail::Site> sites_;  // By a hash of the FoundSite.
  std::string name_;
  int backward_ = -1;
  std::map<Issuer, std::optional<CallOrigin>> origins_in_backward_;
};

}  // namespace

CallOrigin origin_of_call() {
  thread_local SiteCache cache;
  return frames_are_readable() && Py_IsInitialized() != 0 ? cache.origin() : CallOrigin();
}

std::function<bool()> track_statement() {
  const PyThreadState* const thread =
      frames_are_readable() ? PyGILState_GetThisThreadState() : nullptr;
  const auto now = FrameReader::for_own_thread().innermost(thread);
  if (!now) return [] { return true; };
  return [thread, address = now->address, instruction = now->instruction] {
    const FrameReader reader = FrameReader::for_any_thread();
    auto frame = reader.innermost(thread);
    for (int left = kMaxFrames; frame && frame->address != address && left > 0; --left)
      frame = reader.outer(*frame);
    return frame && frame->address == address && frame->instruction == instruction;
  };
}

unsigned long main_thread_id() { return python_main_thread.load(std::memory_order_relaxed); }

void set_main_thread_id(unsigned long id) { python_main_thread.store(id); }

std::string name_of_calling_thread(unsigned long id) {
  const std::scoped_lock lock(per_process<ThreadNames>().mutex);
  const auto found = per_process<ThreadNames>().names.find(id);
  return found != per_process<ThreadNames>().names.end() ? found->second : "";
}

}  // namespace stretto::adapter
