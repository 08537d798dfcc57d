#include "trace/loader.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "record/format.h"
#include "trace/pytorch.h"
#include "trace/read_record.h"

namespace stretto::detail::trace {
namespace {

constexpr const char* kUnknownFormat =
    "it is not a Stretto record, a Kineto trace, an execution trace or a flight-recorder dump";

}  // namespace

// Tells a JSON file's format by the key of its main array, and hands the items to that format's
// reader.
class Loader::FormatDetector final : public JsonVisitor {
 public:
  explicit FormatDetector(Loader& loader) : loader_(loader) {}

  bool opens(std::string_view key) override {
    if (reader) return false;
    if (key == "traceEvents" || key.empty()) start(Format::kKineto, kineto_reader);
    if (key == "nodes") start(Format::kExecutionTrace, execution_trace_reader);
    if (key == "entries") start(Format::kFlightRecorder, flight_recorder_reader);
    return reader != nullptr;
  }

  bool keeps(std::string_view key, std::string_view text) override {
    return reader->keeps(key, text);
  }
  void item(Json item) override { reader->item(item); }

  void member(std::string_view key, Json value) override {
    for (const char* wanted :
         {"baseTimeNanoseconds", "distributedInfo", "schema", "version", "pg_config"}) {
      if (key != wanted || !value || Json(top)[key]) continue;
      std::get<JsonValue::Object>(top.data).push_back({wanted, value.raw()});
    }
  }

  JsonValue top = {JsonValue::Object()};  // The top-level members that the readers use.
  Format format = Format::kKineto;
  std::unique_ptr<PyTorchReader> reader;

 private:
  void start(Format found, std::unique_ptr<PyTorchReader> (*make)(TraceBuilder&)) {
    format = found;
    reader = make(loader_.builder_for(found));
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
}

void Loader::read(const Source& source) {
  std::string start(record::kMagic.size(), 0);
  if (source.read(0, start) == 0) reject("it is empty");
  Format format = Format::kRecord;
  RankTrace rank;
  if (start == record::kMagic) {
    rank = read_record(source, builder_for(format));
  } else {
    FormatDetector detector(*this);
    const std::string parse_error = visit_json(source, detector);
    // A rank that has made no call dumps no entries.
    if (Json(detector.top)["pg_config"]) detector.opens("entries");
    const bool claims_json = start.find('{') != std::string::npos;
    if (!detector.reader)
      reject(parse_error.empty() || !claims_json ? kUnknownFormat : parse_error);
    format = detector.format;
    try {
      rank = detector.reader->finish(detector.top, source.name);
    } catch (const Error&) {
      if (parse_error.empty()) throw;
      reject(parse_error, ", and there is no call before that");
    }
    if (format == Format::kFlightRecorder && rank.calls.empty() &&
        !Json(detector.top)["pg_config"]) {
      reject(parse_error.empty() ? kUnknownFormat : parse_error);
    }
    rank.truncated = !parse_error.empty();
    if (rank.truncated) {
      builder_for(format).trace().notes.push_back(
          cat(source.name, ": ", parse_error, "; what precedes that has been used."));
    }
  }
  rank.file = source.name;
  RankTrace& added = builder_for(format).add(std::move(rank));
  totals_[format][added.rank] = totals_of(added, format);
  if (totals_only_) added.calls = {};
}

const Trace& Loader::trace() {
  constexpr std::size_t kMaxReported = 5;
  if (trace_) return *trace_;
  if (totals_.empty()) {
    if (refusals_.empty()) reject("there is no file to read");
    // A cause other than an unknown format is more useful, so it is preferred.
    const auto specific = std::ranges::find_if(
        refusals_, [](const std::string& text) { return !text.ends_with(kUnknownFormat); });
    reject(specific != refusals_.end() ? *specific : refusals_[0],
           refusals_.size() > 1 ? " (nor can any other file be used)" : "");
  }
  Trace& trace = trace_.emplace(std::move(builder_for(totals_.begin()->first)).finish());
  for (const auto& [format, ranks] : totals_) {
    if (format != trace.format)
      trace.notes.push_back(
          cat("Each ", name_of(format), " is left out; name those alone to read them."));
  }
  for (std::size_t i = 0; i < std::min(refusals_.size(), kMaxReported); ++i)
    trace.notes.push_back(cat("Left out ", refusals_[i], "."));
  if (refusals_.size() > kMaxReported)
    trace.notes.push_back(cat("Left out ", refusals_.size() - kMaxReported, " more files."));
  std::vector<int> wrapped;
  for (const auto& [number, rank] : trace.ranks) {
    if (rank.wrapped) wrapped.push_back(number);
  }
  if (!wrapped.empty())
    trace.notes.push_back(
        cat("The oldest calls of ", rank_list(wrapped), " have been overwritten."));
  if (const std::vector<int> missing = trace.missing_ranks(); !missing.empty()) {
    trace.notes.push_back(cat("There is no file of ", rank_list(missing), "."));
  }
  return trace;
}

std::string Loader::summary() {
  const Trace& whole = trace();
  return summary_json(whole, totals_.begin()->second);
}

}  // namespace stretto::detail::trace
