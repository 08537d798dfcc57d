#pragma once

// Reads the frames of Python's threads without the GIL.
//
// Taking the GIL would make a call wait for other threads, and is impossible while an absent rank
// holds it in native code. CPython has no interface for doing without, so this reads its frames
// directly. `frames_are_readable` checks the layout against the public interface.

#include <Python.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/system.h"
#include "call/site.h"

namespace stretto::adapter {

// The folders that tell whose code a file is. Each ends with a slash.
struct Folders {
  std::string torch;
  std::string stretto;
  std::string standard_library;
  std::vector<std::string> import_path;
};

// Call it once in each process, with the GIL and from Python code, before anything below.
void prepare_to_read_frames(Folders folders);
bool frames_are_readable();

// What a code object says, and what follows from its file's name.
struct Code {
  enum class Origin : std::uint8_t {
    kProgram,
    kPackage,   // An installed package other than PyTorch and Stretto.
    kPlumbing,  // The standard library, and code that PyTorch has generated.
    kPyTorch,   // PyTorch or Stretto.
  };

  bool is_users() const { return origin <= Origin::kPackage; }
  // `offset` is that of an instruction, in bytes.
  detail::SourceLine line_at(std::ptrdiff_t offset) const;

  std::string file;  // It is relative to the import path, where possible.
  std::string function;
  std::string line_table;
  int first_line = 0;
  Origin origin = Origin::kProgram;
  detail::Issuer issuer = detail::Issuer::kProgram;
  bool runs_backward = false;  // It is the function that enters the autograd engine.
};

struct Frame {
  std::ptrdiff_t offset() const;

  const void* address = nullptr;
  const PyCodeObject* code = nullptr;  // It may be another kind of object, in a frame of C code.
  const char* instruction = nullptr;
  const void* previous = nullptr;
};

// A thread's own frames stand still while it is inside a call, so it reads them directly. Another
// thread's may be freed at any moment. Those are copied through a pipe, so that a bad address gives
// an error and not a crash, and the result may be nonsense.
class FrameReader {
 public:
  static FrameReader for_own_thread() { return {}; }
  static FrameReader for_any_thread();

  // These return nothing at the end, and for what cannot be read.
  std::optional<Frame> innermost(const PyThreadState* thread) const;
  std::optional<Frame> outer(const Frame& frame) const { return frame_at(frame.previous); }
  std::optional<Code> code_of(const Frame& frame) const;

  struct Thread {
    const PyThreadState* state;
    unsigned long id;
  };
  std::vector<Thread> threads() const;

 private:
  FrameReader() = default;

  bool read(const void* from, void* to, std::size_t bytes) const;
  template <class T>
  std::optional<T> read(const void* from) const;
  std::optional<Frame> frame_at(const void* address) const;
  std::optional<std::string> text_of(const PyObject* text) const;

  bool is_direct_ = true;
  detail::Descriptor pipe_out_;
  detail::Descriptor pipe_in_;
};

// No walk goes further than this, since a torn stack may lead round in a circle.
inline constexpr int kMaxFrames = 4096;

}  // namespace stretto::adapter
