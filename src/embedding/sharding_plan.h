#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/rows.h"
#include "stretto/export.h"

namespace stretto::detail::embedding {

inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 32) - 1;
inline constexpr std::int64_t kMaxColumns = 1 << 20;

enum class Pooling : std::uint8_t { kSum, kMean, kNone };
enum class Sharding : std::uint8_t { kTable, kRow, kColumn, kReplicated };

struct Table {
  std::string name;
  std::int64_t rows = 0;
  std::int64_t dim = 0;
  Pooling pooling = Pooling::kSum;
  std::vector<std::string> features = {};
  std::optional<Sharding> sharding = {};  // In a Plan there always is one.
  double ids_per_bag = 1;                 // An estimate, for the planner.
};

// A rectangle of a table, which is never empty. No rank has two of one table.
struct Shard {
  int rank = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t first_column = 0;
  std::int64_t columns = 0;
};

struct Feature {
  std::string name;
  int table = 0;
};

// Which rank holds what. Equal arguments give equal plans.
class STRETTO_API ShardingPlan {
 public:
  // Throws kInvalidArgument for tables that make no sense.
  ShardingPlan(std::vector<Table> tables, Rule rule, int ranks);

  const std::vector<Table>& tables() const { return tables_; }
  const std::vector<Feature>& features() const { return features_; }
  Rule rule() const { return rule_; }
  int ranks() const { return ranks_; }

  // In the order of their ranks. Row shards are equally long, but for the last.
  const std::vector<Shard>& shards_of(int table) const { return shards_[table]; }
  // Null if that rank has none.
  const Shard* shard_on(int table, int rank) const;
  // How many numbers of optimizer state a shard has.
  std::size_t state_count(const Shard& shard) const;

  // A line for each table, and one for each rank.
  std::string describe() const;

 private:
  // What a rank holds, in bytes, and reads for each sample of a rank's batch, in numbers.
  struct Load {
    double memory = 0;
    double lookups = 0;
  };

  Load load_of(int table, const Shard& shard) const;
  std::vector<Load> loads() const;
  std::vector<Shard> split_table(int table, Sharding sharding) const;
  double assign_shards(std::span<const Sharding> shardings);

  std::vector<Table> tables_;
  std::vector<Feature> features_;
  Rule rule_;
  int ranks_;
  std::vector<std::vector<Shard>> shards_;
};

}  // namespace stretto::detail::embedding
