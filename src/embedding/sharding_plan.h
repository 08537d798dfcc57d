#pragma once

#include <cstddef>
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

enum class Sharding : std::uint8_t { kTable, kRow, kColumn, kReplicated };

struct Table {
  std::string name;
  std::int64_t rows = 0;
  std::int64_t dim = 0;
  std::vector<std::string> features = {};
  // Empty lets the planner choose. The tables of a ShardingPlan always have one.
  std::optional<Sharding> sharding = {};
  double ids_per_bag = 1;  // An estimate, for the planner.
};

// A rectangle of a table, which is never empty. No rank has two shards of one table.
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

// Decides which rank holds which shard. Equal arguments give equal plans, on every rank.
class STRETTO_API ShardingPlan {
 public:
  // Throws kInvalidArgument for tables that make no sense.
  ShardingPlan(std::vector<Table> tables, Rule rule, int ranks);

  const std::vector<Table>& tables() const { return tables_; }
  const std::vector<Feature>& features() const { return features_; }
  Rule rule() const { return rule_; }
  int ranks() const { return ranks_; }

  // A table's shards, sorted by rank. All row shards but the last have the same number of rows.
  const std::vector<Shard>& shards_of(int table) const { return shards_[table]; }
  // Returns null if that rank has no shard of the table.
  const Shard* shard_on(int table, int rank) const;
  // How many numbers of optimizer state a shard has.
  std::size_t state_count(const Shard& shard) const;
  // Whether several ranks hold the whole table, and so must sum their gradients.
  bool has_replicas(int table) const;
  // Whether the table is cut by columns under row-wise Adagrad, which needs the squares of a whole
  // row's gradient.
  bool shares_squares(int table) const;

  // Returns a line of text for each table, and one for each rank.
  std::string describe() const;

 private:
  // `memory` is the bytes that a rank holds. `lookups` is the floats that it reads when every
  // rank's batch has one sample.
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
