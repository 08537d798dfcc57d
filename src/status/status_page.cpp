#include "status/status_page.h"

#include <new>
#include <utility>

#include "base/wire.h"

namespace stretto::detail {
namespace {

constexpr std::size_t kMaxPartingsKept = 16;

StatusPage& make_page(ShmEndpoint& endpoint) {
  const Range range = endpoint.arena().allocate(sizeof(StatusPage), sizeof(StatusPage));
  endpoint.self()->header().status_page = range.offset;
  return *new (endpoint.self()->mapping().at(range.offset)) StatusPage;
}

}  // namespace

std::optional<KnownWaits> read_waits(const Process& process) {
  const auto location = StatusPage::of(process).waits.read();
  const auto encoded = location ? PublishedText::read(process.mapping(), *location) : std::nullopt;
  if (!encoded) return std::nullopt;
  return wire::decode<KnownWaits>(*encoded);
}

ProcessStatus::ProcessStatus(ShmEndpoint& endpoint)
    : endpoint_(endpoint), page_(make_page(endpoint)), waits_{endpoint.address().id} {
  set_answerer(Topic::kWaits, [this](std::string_view) {
    const std::scoped_lock lock(mutex_);
    return wire::encode(waits_);
  });
  set_answerer(Topic::kJob, [this](std::string_view) { return answer_on_job(); });
  endpoint.set_answerer([this](std::string_view question) { return answer(question); });
}

void ProcessStatus::publish_new_sites() noexcept try {
  const std::scoped_lock lock(mutex_);
  page_.sites.catch_up(endpoint_.arena());
  record_.name_sites();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): peers see an unknown site.
}

// Peers quote it inside their own messages, so it is only the first line.
void ProcessStatus::set_last_error(const std::string& message) {
  page_.last_error.write({message.substr(0, message.find('\n'))});
}

void ProcessStatus::note_failure(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  set_last_error(message);
  if (first_failure_.empty()) first_failure_ = message;
  record_.note_error(message);
}

void ProcessStatus::note_refusal(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  set_last_error(message);
}

void ProcessStatus::note_exception(std::string_view text) {
  constexpr std::size_t kMaxBytes = 1024;
  const std::scoped_lock lock(mutex_);
  page_.exception.write({clean_text(text, kMaxBytes)});
}

void ProcessStatus::note_parting(const std::string& parting) {
  if (parting.empty()) return;
  const std::scoped_lock lock(mutex_);
  if (partings_.size() == kMaxPartingsKept) partings_.erase(partings_.begin() + 1);
  partings_.push_back(parting);
}

std::string ProcessStatus::explain(const SitesByRank& sites) {
  const std::scoped_lock lock(mutex_);
  return describe_sites(sites) + describe_partings(partings_);
}

Cycle ProcessStatus::suspected_cycle() {
  const std::scoped_lock lock(mutex_);
  return suspected_cycle_;
}

void ProcessStatus::set_suspected_cycle(Cycle cycle) {
  const std::scoped_lock lock(mutex_);
  suspected_cycle_ = std::move(cycle);
}

void ProcessStatus::publish_waits(const KnownWaits& all, const KnownWaits& for_host) {
  const std::string encoded = wire::encode(for_host);
  const std::scoped_lock lock(mutex_);
  waits_ = all;
  page_.waits.write(waits_on_host_.write(encoded));
}

void ProcessStatus::set_watched_waits(std::vector<ProcessReport::Wait> waits, Cycle cycle) {
  const std::scoped_lock lock(mutex_);
  watched_waits_ = std::move(waits);
  watched_cycle_ = std::move(cycle);
}

void ProcessStatus::add_job(const std::shared_ptr<const Job>& job) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(jobs_, [](const auto& weak) { return weak.expired(); });
  jobs_.push_back(job);
}

std::string ProcessStatus::answer_on_job() {
  std::shared_ptr<const Job> largest;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& weak : jobs_) {
      const auto job = weak.lock();
      if (job && (!largest || job->processes.size() > largest->processes.size())) largest = job;
    }
  }
  if (!largest) return "";
  const auto own = wire::decode<ProcessReport>(answer(question_on(Topic::kReport)));
  return wire::encode(survey_job(*largest, own));
}

void ProcessStatus::set_answerer(Topic topic, Answerer answerer, std::uint64_t key) {
  const std::scoped_lock lock(mutex_);
  std::swap(answerers_[topic][key], answerer);
  if (!answerers_[topic][key]) answerers_[topic].erase(key);
}

std::string ProcessStatus::answer(std::string_view question) noexcept try {
  std::unique_lock lock(mutex_);
  const auto answerers = answerers_[static_cast<Topic>(question.at(0))];
  lock.unlock();
  for (const auto& [key, answerer] : answerers) {
    if (std::string reply = answerer(question.substr(1)); !reply.empty()) return reply;
  }
  return "";
} catch (const std::exception&) {
  return "";
}

ProcessReport ProcessStatus::report() {
  const std::scoped_lock lock(mutex_);
  ProcessReport report = {
      .pid = endpoint_.self()->header().pid,
      .waits = watched_waits_,
      .suspected_cycle = suspected_cycle_.empty() ? watched_cycle_ : suspected_cycle_,
      .partings = partings_,
      .first_failure = first_failure_,
      .exception = exception()};
  for (const BlockedCall& call : waits_.own().calls) {
    report.waits.push_back({call, waits_.own().duration});
  }
  return report;
}

}  // namespace stretto::detail
