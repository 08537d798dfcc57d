#pragma once

#include <string>

#include "base/settings.h"
#include "record/format.h"

namespace stretto::detail {

constexpr std::size_t record_file_bytes(std::size_t slots) {
  return record::kHeaderBytes + record::kNamesBytes + slots * sizeof(record::Slot);
}

struct RecordFile {
  std::string path;
  record::FileHeader* header;  // The whole file is mapped there, and locked while it is.
};

// Creates a file, with all its blocks allocated, in a folder that is named after the group's id.
RecordFile create_record_file(const Settings& settings, std::uint64_t group, int rank);

void unmap_record_file(record::FileHeader& header);

}  // namespace stretto::detail
