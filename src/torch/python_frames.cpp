#include "torch/python_frames.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <string_view>
#include <utility>

#include "base/text.h"

namespace stretto::adapter {
namespace {

// The start of CPython's _PyInterpreterFrame, as pointers. It is the same from 3.12 to 3.15.
using FrameWords = std::array<const char*, 8>;
constexpr std::size_t kCodeWord = PY_VERSION_HEX >= 0x030C0000 ? 0 : 4;
constexpr std::size_t kPreviousWord = PY_VERSION_HEX >= 0x030C0000 ? 1 : 6;
constexpr std::size_t kInstructionWord = 7;
// From 3.14, the low bits of the reference to the code are flags.
constexpr std::uintptr_t kReferenceFlags = 3;

constexpr Py_ssize_t kMaxNameLength = 4096;
constexpr Py_ssize_t kMaxLineTableBytes = 1 << 24;

// Null while frames cannot be read. It is never freed, because any thread may be using it.
std::atomic<const Folders*> known_folders = nullptr;

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

Code::Origin origin_of(std::string_view file, const Folders& folders) {
  if (file.starts_with(folders.torch) || file.starts_with(folders.stretto))
    return Code::Origin::kPyTorch;
  // PyTorch's deprecated functions are wrapped by typing_extensions.
  if (file.starts_with("<frozen ") || file.starts_with("<eval_with_key>") ||
      contains(file, "/torchinductor_") || file.ends_with("/typing_extensions.py")) {
    return Code::Origin::kPlumbing;
  }
  if (contains(file, "/site-packages/") || contains(file, "/dist-packages/"))
    return Code::Origin::kPackage;
  return file.starts_with(folders.standard_library) ? Code::Origin::kPlumbing
                                                    : Code::Origin::kProgram;
}

// Takes a Code that has its whole path.
void classify(Code& code, const Folders& folders) {
  code.origin = origin_of(code.file, folders);
  if (code.file.starts_with(folders.torch)) {
    code.issuer = detail::issuer_in_pytorch(
        std::string_view(code.file).substr(folders.torch.size()), code.function);
    code.runs_backward = code.function == "_engine_run_backward";
  }
  std::size_t longest = 0;
  for (const std::string& folder : folders.import_path) {
    if (code.file.starts_with(folder)) longest = std::max(longest, folder.size());
  }
  code.file.erase(0, longest);
  // Of "outer.<locals>.inner", the last part is enough beside the line.
  constexpr std::string_view kLocals = "<locals>.";
  if (const auto at = code.function.rfind(kLocals); at != std::string::npos) {
    code.function.erase(0, at + kLocals.size());
  }
}

// The signed number that starts at `at`, in six bits a byte.
int read_line_change(std::string_view table, std::size_t at) {
  unsigned value = 0;
  for (unsigned shift = 0; at < table.size() && shift < 30; shift += 6, ++at) {
    value |= (table[at] & 63U) << shift;
    if ((table[at] & 64) == 0) break;
  }
  return (value & 1) != 0 ? -static_cast<int>(value >> 1) : static_cast<int>(value >> 1);
}

}  // namespace

// Each entry of the table starts with the only one of its bytes that has the top bit set. That byte
// has the entry's form, and the number of instructions that it covers. Objects/locations.md in
// CPython's source has the format.
detail::SourceLine Code::line_at(std::ptrdiff_t offset) const {
  constexpr int kFirstShortChange = 10;
  constexpr int kFirstLongChange = 13;
  constexpr int kNoLocation = 15;
  int line = first_line;
  for (std::size_t at = 0; at < line_table.size() && offset >= 0; ++at) {
    const auto first = static_cast<unsigned char>(line_table[at]);
    if ((first & 128) == 0) continue;
    const int form = first >> 3 & 15;
    if (form >= kFirstShortChange && form < kFirstLongChange) line += form - kFirstShortChange;
    if (form >= kFirstLongChange && form < kNoLocation)
      line += read_line_change(line_table, at + 1);
    offset -= 2 * ((first & 7) + 1);
  }
  // The instruction is outside the table if it is in a thread's own copy of the code.
  return {file, offset < 0 ? line : first_line, function};
}

std::ptrdiff_t Frame::offset() const {
  const auto start =
      reinterpret_cast<std::uintptr_t>(code) + offsetof(PyCodeObject, co_code_adaptive);
  return static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(instruction) - start);
}

FrameReader FrameReader::for_any_thread() {
  FrameReader reader;
  reader.is_direct_ = false;
  if (std::array<int, 2> ends{}; pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) == 0) {
    reader.pipe_out_ = detail::Descriptor(ends[0]);
    reader.pipe_in_ = detail::Descriptor(ends[1]);
  }
  return reader;
}

bool FrameReader::read(const void* from, void* to, std::size_t bytes) const {
  if (from == nullptr) return false;
  if (is_direct_) {
    std::memcpy(to, from, bytes);
    return true;
  }
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t written = write(pipe_in_.get(), static_cast<const char*>(from) + done,
                                  std::min<std::size_t>(bytes - done, PIPE_BUF));
    if (written <= 0 || ::read(pipe_out_.get(), static_cast<char*>(to) + done, written) != written)
      return false;
    done += written;
  }
  return true;
}

template <class T>
std::optional<T> FrameReader::read(const void* from) const {
  T value;
  return read(from, static_cast<void*>(&value), sizeof(T)) ? std::optional(value) : std::nullopt;
}

std::optional<Frame> FrameReader::frame_at(const void* address) const {
  const auto words = read<FrameWords>(address);
  if (!words) return std::nullopt;
  const char* code = (*words)[kCodeWord];
  code -= reinterpret_cast<std::uintptr_t>(code) & kReferenceFlags;
  return Frame{address, reinterpret_cast<const PyCodeObject*>(code), (*words)[kInstructionWord],
               (*words)[kPreviousWord]};
}

std::optional<Frame> FrameReader::innermost(const PyThreadState* thread) const {
  if (thread == nullptr) return std::nullopt;
#if PY_VERSION_HEX >= 0x030D0000
  const auto address = read<const void*>(&thread->current_frame);
#else
  const _PyCFrame* const outer =
      read<const _PyCFrame*>(static_cast<const void*>(&thread->cframe)).value_or(nullptr);
  const auto address = read<const void*>(
      outer != nullptr ? static_cast<const void*>(&outer->current_frame) : nullptr);
#endif
  return frame_at(address.value_or(nullptr));
}

std::optional<std::string> FrameReader::text_of(const PyObject* text) const {
  const auto head = read<PyASCIIObject>(text);
  if (!head || head->ob_base.ob_type != &PyUnicode_Type || head->state.compact == 0 ||
      head->length < 0 || head->length > kMaxNameLength) {
    return std::nullopt;
  }
  const std::size_t width = head->state.kind;
  const char* const data =
      reinterpret_cast<const char*>(text) +
      (head->state.ascii != 0 ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject));
  std::string bytes(head->length * width, 0);
  if (width > sizeof(char32_t) || !read(data, bytes.data(), bytes.size())) return std::nullopt;
  if (head->state.ascii != 0) return bytes;
  std::u32string characters(head->length, 0);
  for (std::size_t i = 0; i < characters.size(); ++i) {
    char32_t& character = characters[i];
    std::memcpy(&character, bytes.data() + i * width, width);
    // Python keeps the invalid bytes of a file's name as lone surrogates.
    if ((character >= 0xd800 && character < 0xe000) || character > 0x10ffff) character = '?';
  }
  return std::filesystem::path(characters).native();
}

std::optional<Code> FrameReader::code_of(const Frame& frame) const {
  const auto object = read<PyObject>(frame.code);
  if (!object || object->ob_type != &PyCode_Type) return std::nullopt;
  const auto fields = read<PyCodeObject>(frame.code);
  if (!fields) return std::nullopt;
  auto file = text_of(fields->co_filename);
  auto function = text_of(fields->co_qualname);
  const auto table = read<PyVarObject>(fields->co_linetable);
  if (!file || !function || !table || table->ob_size < 0 || table->ob_size > kMaxLineTableBytes)
    return std::nullopt;
  // The interpreter has frames of its own, between C and Python and under a constructor.
  if (*file == "<shim>" || fields->co_firstlineno == 0) return std::nullopt;
  Code code = {std::move(*file), std::move(*function), std::string(table->ob_size, 0),
               fields->co_firstlineno};
  const char* const entries =
      reinterpret_cast<const char*>(fields->co_linetable) + offsetof(PyBytesObject, ob_sval);
  if (!read(entries, code.line_table.data(), code.line_table.size())) return std::nullopt;
  if (const Folders* const folders = known_folders.load()) classify(code, *folders);
  return code;
}

std::vector<FrameReader::Thread> FrameReader::threads() const {
  constexpr std::size_t kMaxThreads = 1024;
  std::vector<Thread> threads;
  PyInterpreterState* const interpreter =
      Py_IsInitialized() != 0 ? PyInterpreterState_Main() : nullptr;
  const PyThreadState* state =
      interpreter != nullptr ? PyInterpreterState_ThreadHead(interpreter) : nullptr;
  while (state != nullptr && threads.size() < kMaxThreads) {
    threads.push_back({state, read<unsigned long>(&state->thread_id).value_or(0)});
    state = read<const PyThreadState*>(static_cast<const void*>(&state->next)).value_or(nullptr);
  }
  return threads;
}

bool frames_are_readable() { return known_folders.load(std::memory_order_relaxed) != nullptr; }

void prepare_to_read_frames(Folders folders) {
  const FrameReader reader = FrameReader::for_any_thread();
  const auto frame = reader.innermost(PyThreadState_Get());
  const auto code = frame ? reader.code_of(*frame) : std::nullopt;
  const auto outer = frame ? reader.outer(*frame) : std::nullopt;
  if (code && outer &&
      code->line_at(frame->offset()).line == PyFrame_GetLineNumber(PyEval_GetFrame())) {
    known_folders.store(new Folders(std::move(folders)));
  } else if (!frames_are_readable() && reader.threads().at(0).id != 0) {
    detail::warn("messages will name no lines of code, because this Python's frames are unknown");
  }
}

}  // namespace stretto::adapter
