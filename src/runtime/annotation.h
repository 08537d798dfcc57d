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
};

// Annotates the calling thread's calls for as long as it lives. An empty label keeps the outer one.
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
