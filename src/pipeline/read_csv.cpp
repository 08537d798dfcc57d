#include <algorithm>
#include <array>
#include <cctype>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "pipeline/csv.h"

namespace stretto::detail::pipeline {
namespace {

constexpr std::string_view kPairSuffix = ")OVERLAP_F_B";
constexpr std::size_t kMaxCellBytes = 200;
// With its transfers and waits, a pass has nine actions. PyTorch may add two for FSDP to each of
// its three computations.
constexpr std::int64_t kMaxActions = 15 * kMaxPasses;

std::optional<int> take_number(std::string_view& text) {
  const std::size_t digits = std::min(text.find_first_not_of("0123456789"), text.size());
  if (digits == 0) return std::nullopt;
  int number = 0;
  for (const char digit : text.substr(0, digits)) {
    // A huge number saturates, and the limits on a schedule's size then refuse it.
    number = std::min(number * 10 + (digit - '0'), 99'999'999);
  }
  text.remove_prefix(digits);
  return number;
}

// Every rank's row has a cell like 0F0. Lines without one that come before the first row are
// titles.
bool has_action(std::string_view line) {
  for (std::size_t at = 1; at + 1 < line.size(); ++at) {
    const auto digit = [&](std::size_t index) { return line[index] >= '0' && line[index] <= '9'; };
    if (std::isalpha(static_cast<unsigned char>(line[at])) != 0 && digit(at - 1) && digit(at + 1)) {
      return true;
    }
  }
  return false;
}

class CsvReader {
 public:
  std::vector<Row> read(std::string_view text) && {
    while (!text.empty()) {
      const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
      text.remove_prefix(std::min(line.size() + 1, text.size()));
      const std::string_view bare =
          line.substr(std::min(line.find_first_not_of(" \""), line.size()));
      if (bare.starts_with('#') || bare.starts_with("```")) continue;
      if (!rows_.empty() || has_action(line)) read_row(line);
    }
    if (rows_.empty()) reject("it has no cells such as 0F0, so it is not a schedule");
    convert_old_dialect();
    return std::move(rows_);
  }

 private:
  void read_row(std::string_view line) {
    rows_.emplace_back();
    std::string cell;
    column_ = 1;
    for (std::size_t at = 0; at <= line.size(); ++at) {
      const char c = at < line.size() ? line[at] : ',';
      const bool in_pair = cell.starts_with('(') && cell.find(')') == std::string::npos;
      const bool separates = c == ',' || c == '\t' || c == '|' || c == ';';
      if (separates && in_pair && at < line.size() && cell.find(';') == std::string::npos) {
        cell += ';';  // A spreadsheet may have taken the pair for two cells.
      } else if (separates) {
        if (!cell.empty() && (column_ > 1 || !cell.starts_with("RANK"))) read_cell(cell);
        cell.clear();
        ++column_;
      } else if (c != ' ' && c != '"' && c != '\'') {
        cell += static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
        if (cell.size() > kMaxCellBytes) reject_cell(cell);
      }
    }
    if (rows_.back().empty()) rows_.pop_back();
    if (std::ssize(rows_) > kMaxRanks) reject("it has more than ", kMaxRanks, " ranks");
  }

  void read_cell(std::string_view cell) {
    if (++actions_ > kMaxActions) reject("it has more than ", kMaxActions, " cells");
    Row& row = rows_.back();
    const std::size_t middle = cell.find(';');
    if (!cell.starts_with('(') || !cell.ends_with(kPairSuffix) || middle == std::string::npos) {
      row.push_back(action_of(cell, cell));
      return;
    }
    row.push_back(action_of(cell.substr(1, middle - 1), cell));
    row.back().paired = true;
    const std::size_t length = cell.size() - kPairSuffix.size() - middle - 1;
    row.push_back(action_of(cell.substr(middle + 1, length), cell));
    if (!is_compute(row.back().kind) || !is_compute(row[row.size() - 2].kind)) reject_cell(cell);
  }

  Action action_of(std::string_view text, std::string_view cell) {
    const auto stage = take_number(text);
    std::string_view name = text.substr(0, text.find_first_of("0123456789"));
    text.remove_prefix(name.size());
    const auto microbatch = take_number(text);
    if (name == "BW" && stage && microbatch) {
      bw_cells_.emplace(*stage, *microbatch);
      name = "B";
    }
    for (int index = 0; index < kKinds && stage && text.empty(); ++index) {
      const auto kind = static_cast<Kind>(index);
      if (name == name_of(kind) && has_microbatch(kind) == microbatch.has_value()) {
        ++counts_.at(index);
        return {*stage, kind, microbatch.value_or(0), false, column_};
      }
    }
    reject_cell(cell);
  }

  [[noreturn]] void reject_cell(std::string_view cell) const {
    std::string shown(cell.substr(0, 40));
    std::ranges::replace_if(shown, [](unsigned char c) { return c >= 0x80; }, '?');
    reject("rank ", rows_.size() - 1, ", cell ", column_, ": ", quote(shown),
           " is not an action such as 0F1, 2I0, 2W0, 1B3 or (0F7;7B3)OVERLAP_F_B");
  }

  // In PyTorch's files of 2024, B meant what is now I, and BW what is now B. A file is in that
  // dialect if it has no I, and has either a BW or as many W as B.
  void convert_old_dialect() {
    const auto count = [&](Kind kind) { return counts_.at(static_cast<std::size_t>(kind)); };
    if (count(Kind::kInput) > 0) return;
    if (bw_cells_.empty() && count(Kind::kBackward) != count(Kind::kWeight)) return;
    for (Row& row : rows_) {
      for (Action& action : row) {
        if (action.kind == Kind::kBackward &&
            !bw_cells_.contains({action.stage, action.microbatch})) {
          action.kind = Kind::kInput;
        }
      }
    }
  }

  std::vector<Row> rows_;
  int column_ = 0;
  std::int64_t actions_ = 0;
  std::array<std::int64_t, kKinds> counts_{};
  std::set<std::pair<int, int>> bw_cells_;  // The stage and microbatch of each BW.
};

}  // namespace

Schedule read_csv(std::string_view text) { return Schedule(CsvReader().read(text)); }

}  // namespace stretto::detail::pipeline
