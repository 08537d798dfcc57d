#pragma once

#include <optional>
#include <string>

#include "stretto/export.h"

namespace stretto {

/// A named queue of calls. Calls on one stream run in order, streams match across ranks by name,
/// and no stream waits for another. Equal names are the same stream.
class STRETTO_API Stream {
 public:
  /// The name has 1 to 200 bytes.
  explicit Stream(const std::string& name);

  const std::string& name() const { return *name_; }
  bool operator==(const Stream&) const = default;

  /// The calling thread's stream, if it is inside a Scope.
  static std::optional<Stream> current();

  /// Puts the calling thread's calls on a stream for as long as it lives.
  class STRETTO_API Scope {
   public:
    explicit Scope(const Stream& stream);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const std::string* previous_;
  };

 private:
  explicit Stream(const std::string* name) : name_(name) {}

  const std::string* name_;
};

}  // namespace stretto
