#include "embedding/sharding_plan.h"

#include <algorithm>
#include <array>
#include <functional>
#include <iomanip>
#include <numeric>
#include <set>
#include <utility>

#include "base/errors.h"
#include "base/numbers.h"

namespace stretto::detail::embedding {
namespace {

// A table is replicated if its rows times the ranks are at most this. Exchanging its summed
// gradients is then less traffic than a batch's lookups would be.
constexpr std::int64_t kMaxReplicatedRows = 1024;
// Tables are sharded by rows until no rank has more than this times the mean memory or lookups.
constexpr double kMaxImbalance = 1.1;

void check_tables(const std::vector<Table>& tables) {
  std::set<std::string> names;
  std::set<std::string> features;
  for (const Table& table : tables) {
    const std::string which = cat("table ", quote(table.name));
    if (!names.insert(table.name).second) reject(which, " is listed twice");
    if (table.rows < 1 || table.rows > kMaxRows) {
      reject(which, ": rows must be from 1 to ", kMaxRows, ", not ", table.rows);
    }
    if (table.dim < 1 || table.dim > kMaxColumns) {
      reject(which, ": dim must be from 1 to ", kMaxColumns, ", not ", table.dim);
    }
    if (!(table.ids_per_bag > 0 && table.ids_per_bag < 1e9)) {
      reject(which, ": ids_per_bag must be a positive number, not ", table.ids_per_bag);
    }
    if (table.features.empty()) reject(which, " has no features");
    for (const std::string& feature : table.features) {
      if (!features.insert(feature).second) reject("feature ", quote(feature), " is listed twice");
    }
  }
}

}  // namespace

ShardingPlan::ShardingPlan(std::vector<Table> tables, Rule rule, int ranks)
    : tables_(std::move(tables)), rule_(rule), ranks_(ranks), shards_(tables_.size()) {
  check_tables(tables_);
  if (ranks < 1) reject("a plan needs at least one rank, not ", ranks);
  std::vector<Sharding> shardings;
  std::vector<int> divisible;
  for (int t = 0; t < std::ssize(tables_); ++t) {
    const Table& table = tables_[t];
    for (const std::string& feature : table.features) features_.push_back({feature, t});
    const bool small = ranks > 1 && table.rows * ranks <= kMaxReplicatedRows;
    shardings.push_back(table.sharding.value_or(small ? Sharding::kReplicated : Sharding::kTable));
    if (!table.sharding && !small) divisible.push_back(t);
  }

  // Whole tables are the cheapest to serve. So the tables are sharded by rows one after another,
  // the heaviest first, until the load is balanced, and the best of those plans is kept.
  Load total;
  assign_shards(shardings);
  for (const Load& load : loads())
    total = {total.memory + load.memory, total.lookups + load.lookups};
  std::ranges::stable_sort(divisible, std::greater(), [&](int t) {
    const Load load = load_of(t, shards_[t][0]);
    return std::max(load.memory / total.memory, load.lookups / total.lookups);
  });
  std::vector<Sharding> best = shardings;
  double lowest = assign_shards(best);
  for (auto t = divisible.begin(); t != divisible.end() && lowest > kMaxImbalance; ++t) {
    shardings[*t] = Sharding::kRow;
    if (const double imbalance = assign_shards(shardings); imbalance < lowest) {
      lowest = imbalance;
      best = shardings;
    }
  }
  assign_shards(best);
  for (std::size_t t = 0; t < tables_.size(); ++t) tables_[t].sharding = best[t];
}

std::vector<Shard> ShardingPlan::split_table(int table, Sharding sharding) const {
  const std::int64_t rows = tables_[table].rows;
  const std::int64_t dim = tables_[table].dim;
  const std::int64_t rows_per_shard = (rows + ranks_ - 1) / ranks_;
  const std::int64_t slices = std::min<std::int64_t>(ranks_, dim);
  std::vector<Shard> shards;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (sharding == Sharding::kReplicated) shards.push_back({rank, 0, rows, 0, dim});
    if (sharding == Sharding::kRow && rank * rows_per_shard < rows) {
      shards.push_back({rank, rank * rows_per_shard,
                        std::min(rows_per_shard, rows - rank * rows_per_shard), 0, dim});
    }
    if (sharding == Sharding::kColumn && rank < slices) {
      const std::int64_t first = dim * rank / slices;
      shards.push_back({rank, 0, rows, first, dim * (rank + 1) / slices - first});
    }
  }
  return shards;
}

// Assigns the shards to ranks. Each whole table, the heaviest first, goes to the rank that has
// least of what the table needs. Returns the highest ratio of any rank's load to the mean.
double ShardingPlan::assign_shards(std::span<const Sharding> shardings) {
  std::vector<std::pair<int, Load>> whole;
  Load mean;
  const auto count = [&](const Load& load) {
    mean = {mean.memory + load.memory / ranks_, mean.lookups + load.lookups / ranks_};
  };
  for (int t = 0; t < std::ssize(tables_); ++t) {
    shards_[t] = split_table(t, shardings[t]);
    if (shardings[t] != Sharding::kTable) continue;
    const Load load = load_of(t, {0, 0, tables_[t].rows, 0, tables_[t].dim});
    whole.emplace_back(t, load);
    count(load);
  }
  std::vector<Load> by_rank = loads();
  std::ranges::for_each(by_rank, count);
  const auto weight = [&](const Load& load) {
    return std::max(load.memory / mean.memory, load.lookups / mean.lookups);
  };
  std::ranges::stable_sort(whole, std::greater(), [&](const auto& t) { return weight(t.second); });
  for (const auto& [table, load] : whole) {
    const auto least = std::ranges::min_element(by_rank, {}, [&, &load = load](const Load& held) {
      return held.memory * load.memory / (mean.memory * mean.memory) +
             held.lookups * load.lookups / (mean.lookups * mean.lookups);
    });
    *least = {least->memory + load.memory, least->lookups + load.lookups};
    const auto rank = static_cast<int>(least - by_rank.begin());
    shards_[table] = {{rank, 0, tables_[table].rows, 0, tables_[table].dim}};
  }
  return weight(std::ranges::max(by_rank, {}, weight));
}

ShardingPlan::Load ShardingPlan::load_of(int table, const Shard& shard) const {
  const Table& whole = tables_[table];
  const auto numbers = static_cast<double>(shard.rows * shard.columns);
  const bool is_replica =
      shards_[table].size() > 1 && shard.rows * shard.columns == whole.rows * whole.dim;
  // A replica serves only its own rank's bags, and any other shard those of all ranks.
  const double bags = static_cast<double>(whole.features.size()) * (is_replica ? 1 : ranks_);
  return {sizeof(float) * (numbers + static_cast<double>(state_count(shard))),
          bags * whole.ids_per_bag * numbers / static_cast<double>(whole.rows)};
}

std::vector<ShardingPlan::Load> ShardingPlan::loads() const {
  std::vector<Load> by_rank(ranks_);
  for (int t = 0; t < std::ssize(tables_); ++t) {
    for (const Shard& shard : shards_[t]) {
      by_rank[shard.rank].memory += load_of(t, shard).memory;
      by_rank[shard.rank].lookups += load_of(t, shard).lookups;
    }
  }
  return by_rank;
}

const Shard* ShardingPlan::shard_on(int table, int rank) const {
  const auto found = std::ranges::lower_bound(shards_[table], rank, {}, &Shard::rank);
  return found != shards_[table].end() && found->rank == rank ? &*found : nullptr;
}

std::size_t ShardingPlan::state_count(const Shard& shard) const {
  if (rule_ == Rule::kSgd) return 0;
  if (rule_ == Rule::kRowwiseAdagrad) return shard.rows;
  return shard.rows * shard.columns * (rule_ == Rule::kAdam ? 2 : 1);
}

bool ShardingPlan::has_replicas(int table) const {
  return tables_[table].sharding == Sharding::kReplicated && shards_[table].size() > 1;
}

bool ShardingPlan::shares_squares(int table) const {
  return tables_[table].sharding == Sharding::kColumn && shards_[table].size() > 1 &&
         rule_ == Rule::kRowwiseAdagrad;
}

std::string ShardingPlan::describe() const {
  constexpr std::array kShardings = {"table", "row", "column", "replicated"};
  std::size_t longest = 5;
  for (const Table& table : tables_) longest = std::max(longest, table.name.size());
  const auto line = [&](const auto& name, const auto& rows, const auto& dim, const auto& sharding,
                        const auto& where) {
    return cat(std::left, std::setw(static_cast<int>(longest)), name, std::right, std::setw(12),
               rows, std::setw(7), dim, "  ", std::left, std::setw(12), sharding, where, "\n");
  };
  std::string text = line("table", "rows", "dim", "sharding", "on");
  for (int t = 0; t < std::ssize(tables_); ++t) {
    const Table& table = tables_[t];
    std::vector<int> holders(shards_[t].size());
    std::ranges::transform(shards_[t], holders.begin(), &Shard::rank);
    const auto sharding = static_cast<std::size_t>(table.sharding.value_or(Sharding::kTable));
    text += line(table.name, table.rows, table.dim, kShardings.at(sharding), rank_list(holders));
  }
  const std::vector<Load> by_rank = loads();
  double lookups = 0;
  for (const Load& load : by_rank) lookups += load.lookups;
  for (int rank = 0; rank < ranks_ && !tables_.empty(); ++rank) {
    text += cat("rank ", rank, ": ", std::fixed, std::setprecision(1), by_rank[rank].memory / kMiB,
                " MiB with optimizer state, ", 100 * by_rank[rank].lookups / lookups,
                "% of the lookups\n");
  }
  text.pop_back();
  return text;
}

}  // namespace stretto::detail::embedding
