#include "trace/user_frames.h"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>

#include "base/numbers.h"

namespace stretto::detail::trace {
namespace {

// The path within PyTorch's package, if the file is in it. A stack does not say where the package
// is, and a user's folder may be named "torch" too.
std::optional<std::string_view> path_in_pytorch(std::string_view file) {
  constexpr std::string_view kPackage = "torch/";
  constexpr std::array kParts = {"_",   "amp/", "autograd/", "cuda/",  "distributed/",
                                 "fx/", "nn/",  "optim/",    "utils/", "multiprocessing/"};
  for (auto at = file.find(kPackage); at != std::string_view::npos;
       at = file.find(kPackage, at + 1)) {
    const std::string_view before = file.substr(0, at);
    const std::string_view rest = file.substr(at + kPackage.size());
    if (!before.empty() && !before.ends_with('/')) continue;
    const auto starts_rest = [&](std::string_view part) { return rest.starts_with(part); };
    if (before.ends_with("-packages/") || std::ranges::any_of(kParts, starts_rest)) return rest;
  }
  return std::nullopt;
}

// Native code, generated code and Python's standard library.
bool is_library_or_generated(std::string_view file) {
  const auto has = [&](std::string_view part) { return file.find(part) != std::string_view::npos; };
  if (!file.ends_with(".py")) return !file.starts_with("<ipython") && file != "<string>";
  return (has("/lib/python3") && !has("-packages/")) || has("/torchinductor_") ||
         file.ends_with("/typing_extensions.py");
}

}  // namespace

bool UserFrames::add(const SourceLine& frame) {
  if (const auto path = path_in_pytorch(frame.file)) {
    const Issuer issuer = issuer_in_pytorch(*path, frame.function);
    if (place_.file.empty() && (issuer_ == Issuer::kProgram || issuer == Issuer::kDdpConstructor))
      issuer_ = issuer;
  } else if (!is_library_or_generated(frame.file)) {
    if (place_.file.empty()) {
      place_ = frame;
    } else {
      caller_ = frame;
    }
  }
  return caller_.file.empty();
}

std::uint64_t UserFrames::hash() const {
  auto hash = static_cast<std::uint64_t>(issuer_);
  for (const SourceLine& each : {place_, caller_})
    hash = mix64(mix64(hash + std::hash<std::string_view>()(each.file)) + each.line);
  return hash;
}

}  // namespace stretto::detail::trace
