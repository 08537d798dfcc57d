#pragma once

// Call sites: the places in the program that calls come from.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/text.h"
#include "stretto/export.h"

namespace stretto::detail {

// The part of PyTorch that makes a call on the program's behalf, if any.
enum class Issuer : std::uint8_t { kProgram, kDdp, kDdpConstructor, kFsdp };

// Whether a function of PyTorch belongs to DDP or FSDP. `file` is relative to the folder of the
// package.
STRETTO_API Issuer issuer_in_pytorch(std::string_view file, std::string_view function);

// A call site as text. The names come from the user's program, so they are cleaned, and cut to fit.
struct SiteText {
  bool is_known() const { return !place.view().empty(); }
  // `train.py:88 in step, through DDP, on thread "saver"`.
  std::string describe(bool with_caller = false) const;

  Text<160> place;   // `train.py:88 in step`
  Text<110> caller;  // The program's next frame, which tells the uses of a helper function apart.
  Text<49> thread;   // It is empty for the main thread.
  Issuer issuer = Issuer::kProgram;
};

// A call site as a number, which is small enough for a call's header. The default is unknown.
class Site {
 public:
  static constexpr int kIndexBits = 14;
  static constexpr int kLineBits = 15;

  Site() = default;
  explicit constexpr Site(std::uint32_t bits) : bits_(bits) {}

  constexpr std::uint32_t bits() const { return bits_; }
  // The position in this process's table of sites. Zero means unknown.
  constexpr std::uint16_t index() const { return bits_ >> kLineBits; }
  // A hash of the file's name and the line, which is the same in every process.
  constexpr std::uint16_t line() const { return bits_ & ((1U << kLineBits) - 1); }

 private:
  std::uint32_t bits_ = 0;
};

// A line of the program.
struct SourceLine {
  // `train.py:88 in step`.
  STRETTO_API std::string describe() const;
  std::string_view base_name() const { return file.substr(file.rfind('/') + 1); }

  std::string_view file = {};
  int line = 0;
  std::string_view function = {};
};

// Adds a site to this process's table, unless it is there. A full table gives the unknown site.
STRETTO_API Site intern_site(const SourceLine& place, const SourceLine& caller,
                             std::string_view thread, Issuer issuer);

// The table only grows. Its first entry is the unknown site.
std::size_t count_sites();
SiteText text_of_site(std::uint16_t index);

// The calling thread's name in the system, or empty if it is the main thread.
STRETTO_API std::string name_of_this_thread();

}  // namespace stretto::detail
