#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <string>

#include "base/errors.h"
#include "base/system.h"
#include "stretto/store.h"

namespace stretto {
namespace {

using detail::cat;
using detail::Descriptor;
using detail::throw_system_error;

// A file name that no other key has. A long key is cut, and told apart by its hash.
std::string file_name(const std::string& key) {
  constexpr std::size_t kLongest = 200;
  std::string name = "key-";
  for (const unsigned char c : key) {
    name += std::isalnum(c) != 0 ? cat(c) : cat("%", static_cast<int>(c), "-");
  }
  if (name.size() <= kLongest) return name;
  return cat(name.substr(0, kLongest), "+", std::hash<std::string>()(key));
}

}  // namespace

FileStore::FileStore(std::filesystem::path folder) : folder_(std::move(folder)) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  if (error) throw_system_error(cat("create the store's folder ", folder_), error.value());
}

void FileStore::set(const std::string& key, const std::string& value) {
  const auto draft = folder_ / cat("draft-", detail::random_id());
  const Descriptor file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file) errno = EIO;  // A short write does not set errno.
  if (!file || write(file.get(), value.data(), value.size()) != std::ssize(value) ||
      std::rename(draft.c_str(), (folder_ / file_name(key)).c_str()) != 0) {
    const int error = errno;
    unlink(draft.c_str());
    throw_system_error(cat("write to the store in ", folder_), error);
  }
}

std::optional<std::string> FileStore::get(const std::string& key) {
  const Descriptor file(open((folder_ / file_name(key)).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return std::nullopt;
  std::string value;
  std::array<char, 4096> block{};
  for (;;) {
    const ssize_t got = file ? read(file.get(), block.data(), block.size()) : -1;
    if (got < 0) throw_system_error(cat("read the store in ", folder_), errno);
    if (got == 0) return value;
    value.append(block.data(), got);
  }
}

}  // namespace stretto
