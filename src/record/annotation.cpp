#include "record/annotation.h"

#include <utility>

namespace stretto::detail {
namespace {

constexpr Annotation kNoAnnotation;

}  // namespace

[[gnu::tls_model("initial-exec")]] constinit thread_local const Annotation* thread_annotation =
    &kNoAnnotation;

Annotated::Annotated(const Annotation& annotation)
    : annotation_(annotation), outer_(std::exchange(thread_annotation, &annotation_)) {
  if (annotation.label.empty()) annotation_.label = outer_->label;
  if (annotation.in_shape.empty()) annotation_.in_shape = outer_->in_shape;
  if (annotation.out_shape.empty()) annotation_.out_shape = outer_->out_shape;
}

Annotated::~Annotated() { thread_annotation = outer_; }

}  // namespace stretto::detail
