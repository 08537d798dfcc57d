// Inputs are record files. Most mutations would fail a slot's checksum, so the stamps are
// recomputed.

#include <cstring>

#include "fuzz/use_trace.h"
#include "record/format.h"

namespace {

using namespace stretto::detail;

void restamp(std::string& file) {
  record::FileHeader header;
  if (file.size() < record::kHeaderBytes) return;
  std::memcpy(static_cast<void*>(&header), file.data(), sizeof header);
  if (header.slots == 0 || header.names_bytes > file.size()) return;
  const std::uint64_t lap = header.positions - header.positions % header.slots;
  std::uint64_t index = 0;
  for (std::size_t at = record::kHeaderBytes + header.names_bytes;
       at + sizeof(record::Slot) <= file.size(); at += sizeof(record::Slot), ++index) {
    record::Slot slot{};
    std::memcpy(&slot, &file[at], sizeof slot);
    const std::uint64_t position =
        lap + index - (lap + index < header.positions ? 0 : header.slots);
    slot.stamp = stamp_of(static_cast<record::Kind>(slot.stamp), position, slot.words);
    std::memcpy(&file[at], &slot, sizeof slot);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  // The halves are two ranks' files.
  std::vector files = {std::string(data, size / 2), std::string(data + size / 2, size - size / 2)};
  for (std::string& file : files) restamp(file);
  stretto::test::use_as_trace(files);
  return 0;
}
