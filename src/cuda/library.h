#pragma once

#include <dlfcn.h>

#include "base/errors.h"

namespace stretto::detail::cuda {

// A shared library that is loaded when it is first needed, and never unloaded.
class Library {
 public:
  explicit Library(const char* name) : name_(name), handle_(dlopen(name, RTLD_NOW)) {
    if (handle_ == nullptr)
      throw Error(ErrorKind::kSystem, cat("CUDA tensors need ", name, ": ", dlerror()));
  }

  template <class Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr)
      throw Error(ErrorKind::kSystem, cat(name_, " is too old: it has no ", symbol));
  }

 private:
  const char* name_;
  void* handle_;
};

}  // namespace stretto::detail::cuda
