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
  std::string_view fallback_label = {};  // If there is no label, here or outside.
  bool hidden = false;                   // It is Stretto's own, and gets no entry.
};

// Annotates the calling thread's calls for as long as it lives. What is empty stays as it is
// outside.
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
