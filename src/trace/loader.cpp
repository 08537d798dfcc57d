#include "trace/loader.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "record/format.h"
#include "trace/numbering.h"
#include "trace/parse_json.h"
#include "trace/parse_pickle.h"
#include "trace/pytorch_fields.h"
#include "trace/pytorch_reader.h"
#include "trace/read_record.h"

namespace stretto::detail::trace {
namespace {

constexpr const char* kUnknownFormat =
    "it is not a Stretto record, a Kineto trace, an execution trace, a flight-recorder dump or a "
    "log with timeouts of NCCL's watchdog";

}  // namespace

// Tells a document's format by the key of its main array, and hands the items to that format's
// reader.
class Loader::FormatDetector final : public JsonVisitor {
 public:
  explicit FormatDetector(Loader& loader) : loader_(loader) {}

  bool opens(std::string_view key) override {
    if (reader) return false;
    if (key == "traceEvents" || key.empty()) reader = kineto_reader(start(Format::kKineto));
    if (key == "nodes") reader = execution_trace_reader(start(Format::kExecutionTrace));
    if (key == "entries")
      reader = flight_recorder_reader(start(Format::kFlightRecorder), loader_.dumps_);
    return reader != nullptr;
  }

  bool keeps(std::string_view key, std::string_view text) override {
    return reader->keeps(key, text);
  }
  void item(Json item) override { reader->item(item); }

  void member(std::string_view key, Json value) override {
    for (const std::string_view wanted : {"baseTimeNanoseconds", "distributedInfo", "schema",
                                          "schemaVersion", "version", "pg_config", "pg_status"}) {
      if (key != wanted || !value || top[key]) continue;
      top.container()->contents.emplace_back(wanted);
      top.container()->contents.push_back(store.copy(value));
    }
  }

  JsonStore store;
  Json top = store.object();  // The top-level members that the readers use.
  Format format = Format::kKineto;
  std::unique_ptr<PyTorchReader> reader;

 private:
  TraceBuilder& start(Format found) {
    format = found;
    return loader_.builder_for(found);
  }

  Loader& loader_;
};

TraceBuilder& Loader::builder_for(Format format) {
  return builders_.try_emplace(format, format, !totals_only_).first->second;
}

void Loader::add(const Source& source) {
  try {
    read({clean_text(source.name, 4096), source.read, source.running});
  } catch (const Error& error) {
    refuse(source.name, error.what());
  }
}

void Loader::refuse(const std::string& file, const std::string& cause) {
  refusals_.push_back(clean_text(cat(file, ": ", cause), 8192));
  if (cause != kUnknownFormat) unreadable_ranks_.insert(rank_in_name(file));
}

void Loader::read(const Source& source) {
  std::string start(record::kMagic.size(), 0);
  if (source.read(0, start) == 0) reject("it is empty");
  if (start != record::kMagic) return read_document(source, start);
  RankTrace rank = read_record(source, builder_for(Format::kRecord));
  rank.file = source.name;
  add_rank(Format::kRecord, std::move(rank));
}

// Whatever is not a known kind of JSON or pickle is searched as a log.
void Loader::read_document(const Source& source, std::string_view start) {
  FormatDetector detector(*this);
  const bool is_pickle = start.starts_with(kFirstByteOfPickle);
  const std::string parse_error =
      is_pickle ? visit_pickle(source, detector) : visit_json(source, detector);
  // A rank that has no call to list dumps no entries.
  if (detector.top["pg_config"]) detector.opens("entries");
  if (!detector.reader || !detector.reader->recognises(detector.top)) {
    if (!is_pickle && logs_.add(source)) return logs_read_.push_back(source.name);
    const bool claims_document = is_pickle || start.find('{') != std::string::npos;
    reject(parse_error.empty() || !claims_document ? kUnknownFormat : parse_error);
  }
  RankTrace rank;
  try {
    rank = detector.reader->finish(detector.top, source.name);
  } catch (const Error&) {
    if (parse_error.empty()) throw;
    reject(parse_error, ", and there is no call before that");
  }
  rank.file = source.name;
  rank.truncated = !parse_error.empty();
  if (rank.truncated)
    builder_for(detector.format)
        .note(cat(source.name, ": ", parse_error, "; what precedes that has been used."));
  add_rank(detector.format, std::move(rank));
}

void Loader::add_rank(Format format, RankTrace rank) {
  TraceBuilder& builder = builder_for(format);
  Totals totals = totals_of(rank);
  if (builder.continues(rank)) totals.add(totals_[format].at(rank.rank));
  RankTrace& added = builder.add(std::move(rank));
  totals_[format][added.rank] = std::move(totals);
  if (!totals_only_) return;
  added.calls = {};
  added.computing = {};
}

void Loader::add_notes(Trace& trace) const {
  constexpr std::size_t kMaxReported = 5;
  for (const auto& [format, ranks] : totals_) {
    if (format != trace.format)
      trace.notes.push_back(
          cat("Each ", name_of(format), " is left out; name those alone to read them."));
  }
  for (std::size_t i = 0; i < std::min(refusals_.size(), kMaxReported); ++i)
    trace.notes.push_back(cat("Left out ", refusals_[i], "."));
  if (refusals_.size() > kMaxReported)
    trace.notes.push_back(cat("Left out ", refusals_.size() - kMaxReported, " more files."));
  std::vector<int> unreadable;
  for (const int rank : unreadable_ranks_) {
    if (rank >= trace.world_size && trace.format == Format::kFlightRecorder)
      unreadable.push_back(rank);
  }
  if (!unreadable.empty())
    trace.gaps.push_back(
        cat("A file that seems to be of ", short_rank_list(unreadable), " could not be read."));
  if (totals_.contains(Format::kLog) &&
      (trace.format == Format::kKineto || trace.format == Format::kExecutionTrace))
    trace.gaps.emplace_back("A log among the files has timeouts; name it alone to examine them.");
  trace.notes.insert(trace.notes.end(), trace.gaps.begin(), trace.gaps.end());
  std::vector<int> wrapped;
  std::vector<int> only_unfinished;
  for (const auto& [number, rank] : trace.ranks) {
    if (rank.wrapped) wrapped.push_back(number);
    if (rank.only_unfinished && trace.format != Format::kLog) only_unfinished.push_back(number);
  }
  if (!wrapped.empty())
    trace.notes.push_back(
        cat("The oldest calls of ", short_rank_list(wrapped), " have been overwritten."));
  if (!only_unfinished.empty())
    trace.notes.push_back(
        cat("No finished call is listed for ", short_rank_list(only_unfinished), "."));
  if (const std::vector<int> missing = trace.missing_ranks(); !missing.empty()) {
    trace.notes.push_back(trace.describe_missing(missing));
  }
}

const Trace& Loader::trace() {
  if (trace_) return *trace_;
  if (logs_.has_timeouts()) {
    for (RankTrace& rank : logs_.finish(builder_for(Format::kLog)))
      add_rank(Format::kLog, std::move(rank));
  } else {
    for (const std::string& file : std::exchange(logs_read_, {})) refuse(file, kUnknownFormat);
  }
  if (totals_.empty()) {
    if (refusals_.empty()) reject("there is no file to read");
    // A cause other than an unknown format is more useful, so it is preferred.
    const auto specific = std::ranges::find_if(
        refusals_, [](const std::string& text) { return !text.ends_with(kUnknownFormat); });
    reject(specific != refusals_.end() ? *specific : refusals_[0],
           refusals_.size() > 1 ? " (nor can any other file be used)" : "");
  }
  Trace& trace = trace_.emplace(std::move(builder_for(totals_.begin()->first)).finish());
  if (trace.format == Format::kFlightRecorder && !totals_only_) dumps_.apply_statuses(trace);
  if (trace.format == Format::kKineto || trace.format == Format::kExecutionTrace)
    number_collectives_apart(trace);
  add_notes(trace);
  return trace;
}

std::string Loader::summary() {
  const Trace& whole = trace();
  return summary_json(whole, totals_.begin()->second);
}

}  // namespace stretto::detail::trace
