#include "embedding/gradient_messages.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "embedding/fork_join.h"

namespace stretto::detail::embedding {
namespace {

// The start of a message.
struct Preamble {
  std::span<const UpdateSettings> settings;
  std::span<const std::uint32_t> tables;

  void write(WordWriter& out) const {
    out.append(settings.size());
    out.append(tables.size());
    out.append(settings);
    out.append(tables);
  }

  static Preamble read(WordReader& in) {
    const std::uint32_t settings = in.take_number();
    const std::uint32_t tables = in.take_number();
    return {in.take<UpdateSettings>(settings), in.take<std::uint32_t>(tables)};
  }
};

// One request's share of an output's gradient.
struct GradientPart {
  const OutputGradient* gradient;
  const BatchRouting::Part* part;

  std::size_t words() const { return part->bags * part->shard->columns; }

  // An empty bag, or the padding, passes its gradient to no row of the table.
  bool reaches_table(std::size_t bag) const {
    const LookupRequest request = gradient->routing->request_of(*part);
    // Only an unpooled request still has the padding, and its bags have one id each.
    const bool is_padding = bag < request.ids.size() &&
                            part->shard->first_row + request.ids[bag] == request.padding_row;
    return request.lengths[bag] > 0 && !is_padding;
  }

  const float* source_of(std::size_t bag) const {
    return gradient->data + part->bag_index(bag) * gradient->row_stride + part->shard->first_column;
  }

  // Returns whether all numbers that reach the table are finite.
  bool copy_to(float* to, float ranks) const {
    const BatchRouting::Output& output = gradient->routing->output(gradient->output);
    const std::size_t width = part->shard->columns;
    const auto scale = row_kernels()[0].scale;
    bool are_finite = true;
    for (std::size_t bag = 0; bag < part->bags; ++bag, to += width) {
      if (bag + kRowsAhead < part->bags) prefetch_row(source_of(bag + kRowsAhead), width);
      const float factor = 1 / (ranks * output.divisor(part->bag_index(bag)));
      if (!scale(source_of(bag), width, factor, to) && reaches_table(bag)) are_finite = false;
    }
    return are_finite;
  }
};

struct ReceivedGradient {
  LookupRequest request;
  const float* rows = nullptr;

  void add_to(SparseGradient& gradient, const Shard& shard) const {
    const float* row = rows;
    std::size_t i = 0;
    for (const std::uint32_t length : request.lengths) {
      for (const std::size_t end = i + length; i < end; ++i) {
        if (shard.first_row + request.ids[i] == request.padding_row) continue;
        gradient.add(request.ids[i], row, request.weights.empty() ? 1 : request.weights[i]);
      }
      row += shard.columns;
    }
  }
};

}  // namespace

GradientMessages write_gradient_messages(const ShardingPlan& plan,
                                         std::span<const OutputGradient> gradients,
                                         std::span<const UpdateSettings> settings, Heap& heap,
                                         int threads) {
  std::vector<std::uint32_t> tables;
  std::vector<std::vector<GradientPart>> parts_by_rank(plan.ranks());
  for (const OutputGradient& gradient : gradients) {
    const BatchRouting::Output& output = gradient.routing->output(gradient.output);
    tables.push_back(output.table);
    for (const auto& part : output.parts)
      parts_by_rank[part.shard->rank].push_back({&gradient, &part});
  }

  std::vector<WordBuffer> descriptions;
  std::vector<std::size_t> words;
  for (const std::vector<GradientPart>& parts : parts_by_rank) {
    WordWriter writer;
    Preamble{settings, tables}.write(writer);
    writer.append(parts.size());
    std::size_t row_words = 0;
    for (const GradientPart& part : parts) {
      part.gradient->routing->request_of(*part.part).write(writer);
      row_words += padded(part.words());
    }
    words.push_back(padded(writer.words()) + row_words);
    descriptions.push_back(std::move(writer).finish());
  }

  std::vector<WordBuffer> buffers = allocate_buffers(heap, words);
  std::atomic<bool> are_finite = true;
  ForkJoin jobs;
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    const WordBuffer& description = descriptions[rank];
    std::copy_n(description.data, description.words * sizeof(float), buffers[rank].data);
    float* rows = buffers[rank].floats() + padded(description.words);
    for (const GradientPart& part : parts_by_rank[rank]) {
      jobs.add(part.words(), [&plan, &are_finite, part, rows] {
        if (!part.copy_to(rows, static_cast<float>(plan.ranks()))) are_finite = false;
      });
      rows += padded(part.words());
    }
  }
  jobs.run(threads);
  return {std::move(buffers), are_finite};
}

TableGradients read_gradient_messages(const Shards& shards, const std::vector<WordBuffer>& messages,
                                      int threads) {
  TableGradients gradients(shards.size());
  std::vector<std::vector<ReceivedGradient>> by_table(shards.size());
  for (const WordBuffer& message : messages) {
    if (message.words == 0) continue;
    WordReader reader(message);
    for (const std::uint32_t table : Preamble::read(reader).tables) {
      gradients[table].emplace(shards[table].rows, shards[table].columns);
    }
    std::vector<LookupRequest> requests(reader.take_number());
    for (LookupRequest& request : requests) request = LookupRequest::read(reader);
    const float* rows = message.floats() + padded(reader.position());
    for (const LookupRequest& request : requests) {
      by_table[request.table].push_back({request, rows});
      rows += padded(request.lengths.size() * shards[request.table].columns);
    }
  }

  constexpr std::size_t kFloatsPerSortedId = 16;  // Sorting an id takes as long as reading these.
  ForkJoin jobs;
  for (std::size_t table = 0; table < shards.size(); ++table) {
    std::optional<SparseGradient>& gradient = gradients[table];
    if (!gradient) continue;
    std::size_t ids = 0;
    for (const ReceivedGradient& received : by_table[table]) ids += received.request.ids.size();
    jobs.add(ids * kFloatsPerSortedId, [&, table, ids, &terms = *gradient] {
      terms.reserve(ids);
      for (const ReceivedGradient& received : by_table[table])
        received.add_to(terms, shards[table]);
      terms.group();
    });
  }
  jobs.run(threads);
  return gradients;
}

std::span<const UpdateSettings> settings_in(const std::vector<WordBuffer>& messages) {
  const auto first = std::ranges::find_if(messages, &WordBuffer::words);
  if (first == messages.end()) return {};
  WordReader reader(*first);
  return Preamble::read(reader).settings;
}

std::vector<WordBuffer> write_replica_sums(const ShardingPlan& plan,
                                           const TableGradients& gradients) {
  WordWriter writer;
  for (int table = 0; table < std::ssize(gradients); ++table) {
    const std::optional<SparseGradient>& gradient = gradients[table];
    if (!gradient || !plan.has_replicas(table)) continue;
    std::vector<float> sums(gradient->ids().size() * gradient->width());
    row_kernels()[0].sum(gradient->sums(), sums.data());
    writer.append(gradient->ids().size());
    writer.append(std::span(gradient->ids()));
    writer.append(std::span<const float>(sums));
  }
  std::vector buffers(plan.ranks(), std::move(writer).finish());
  return buffers;
}

void add_up_replica_sums(const ShardingPlan& plan, const std::vector<WordBuffer>& sums,
                         TableGradients& gradients) {
  std::vector<WordReader> readers(sums.begin(), sums.end());
  for (int table = 0; table < std::ssize(gradients); ++table) {
    if (!gradients[table] || !plan.has_replicas(table)) continue;
    const Table& whole = plan.tables()[table];
    SparseGradient& total = gradients[table].emplace(whole.rows, whole.dim);
    for (WordReader& reader : readers) {
      for (const std::uint32_t id : reader.take<std::uint32_t>(reader.take_number())) {
        total.add(id, reader.take<float>(whole.dim).data(), 1);
      }
    }
    total.group();
  }
}

}  // namespace stretto::detail::embedding
