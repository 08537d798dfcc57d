#pragma once

#include <dlfcn.h>

#include <string>
#include <string_view>
#include <utility>

#include "base/errors.h"

namespace stretto::detail {

// A shared library that is loaded when it is first needed, and never unloaded.
class Library {
 public:
  // `need` starts the message if the library cannot be loaded, as in "the CUDA kernel needs".
  Library(std::string name, std::string_view need)
      : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) throw Error(ErrorKind::kSystem, cat(need, " ", name_, ": ", dlerror()));
  }

  template <class Function>
  void find(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr)
      throw Error(ErrorKind::kSystem, cat(name_, " is too old: it has no ", symbol));
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace stretto::detail
