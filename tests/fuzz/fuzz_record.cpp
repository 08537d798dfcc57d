// Inputs are record files. Most mutations would fail a slot's checksum, so the stamps are
// recomputed.

#include <cstring>

#include "record/format.h"
#include "trace/doctor.h"
#include "trace/export.h"
#include "trace/loader.h"
#include "trace/replay.h"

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
  trace::Loader loader(false);
  // The halves are two ranks' files.
  for (std::string file :
       {std::string(data, size / 2), std::string(data + size / 2, size - size / 2)}) {
    restamp(file);
    const auto read = [&](std::uint64_t offset, std::span<char> into) {
      return file.copy(into.data(), into.size(), std::min<std::size_t>(offset, file.size()));
    };
    loader.add({"file", read});
  }
  try {
    const trace::Trace& whole = loader.trace();
    loader.summary();
    diagnose(whole);
    to_perfetto(whole);
    to_timeline(whole);
    to_chakra(whole, whole.ranks.begin()->first);
    to_param(whole, whole.ranks.begin()->first);
    plan_replay(whole);
  } catch (const stretto::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is right.
  }
  return 0;
}
