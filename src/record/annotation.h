#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "stretto/export.h"

namespace stretto::detail {

// What only the issuer of a call knows about it, for the record.
struct Annotation {
  std::string_view label = {};
  std::span<const std::int64_t> in_shape = {};
  std::span<const std::int64_t> out_shape = {};
  bool hidden = false;  // The call is Stretto's own, and is not recorded.
};

// The calling thread's annotation. It is never null.
[[gnu::tls_model(
    "initial-exec")]] extern constinit thread_local const Annotation* thread_annotation;

// Annotates the calling thread's calls for as long as it lives. An empty member is taken from the
// enclosing Annotated.
class STRETTO_API Annotated {
 public:
  explicit Annotated(const Annotation& annotation);
  ~Annotated();
  Annotated(const Annotated&) = delete;
  Annotated& operator=(const Annotated&) = delete;

 private:
  Annotation annotation_;
  const Annotation* outer_;
};

}  // namespace stretto::detail
