#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/text.h"
#include "record/record.h"
#include "shm/endpoint.h"
#include "shm/published.h"
#include "shm/published_text.h"
#include "status/job.h"
#include "status/peer_process.h"
#include "status/process_report.h"
#include "status/process_waits.h"
#include "status/site_table.h"

namespace stretto::detail {

// Where this process's block for a subgroup that is being set up can be found.
struct BootstrapEntry {
  std::uint64_t key = 0;
  std::uint64_t nonce = 0;
  Offset block = 0;
};

// What a process tells the other processes on its host about itself. It is in the process's arena.
struct StatusPage {
  static StatusPage& of(const Process& process) {
    return *process.mapping().at<StatusPage>(process.header().status_page);
  }

  SharedRecord record;
  SharedSites sites;
  Published<TextLocation> waits;  // It leads to a KnownWaits.
  Published<Text<4096>> last_error;
  Published<Text<1024>> exception;
  std::array<Published<BootstrapEntry>, 32> bootstrap_entries;
  std::atomic<std::uint32_t> bootstrap_entries_in_use = 0;  // A bit for each entry.
};

inline SiteText read_site(const Process& process, std::uint16_t index) {
  return StatusPage::of(process).sites.read(process.mapping(), index);
}

inline std::string read_exception(const Process& process) {
  const auto exception = StatusPage::of(process).exception.read();
  return exception ? std::string(exception->view()) : "";
}

// Empty if the process has never waited for long, or is just changing what it has published.
std::optional<KnownWaits> read_waits(const Process& process);

// Keeps what this process knows about itself, writes its StatusPage, and answers its peers'
// questions. Any thread may use it.
class ProcessStatus {
 public:
  explicit ProcessStatus(ShmEndpoint& endpoint);
  ~ProcessStatus() { endpoint_.set_answerer(nullptr); }
  ProcessStatus(const ProcessStatus&) = delete;
  ProcessStatus& operator=(const ProcessStatus&) = delete;

  ShmEndpoint& endpoint() { return endpoint_; }
  StatusPage& page() { return page_; }
  Record& record() { return record_; }

  // Call it before the site is put anywhere that peers read.
  void publish_site(Site site) {
    if (!page_.sites.has(site.index())) [[unlikely]] {
      publish_new_sites();
    }
  }

  // Notes an error that has failed a group.
  void note_failure(const std::string& message);
  // Notes an error that has left the group usable, but may explain why this rank is absent.
  void note_refusal(const std::string& message);
  // Notes an exception that is ending the program, or one of its threads.
  void note_exception(std::string_view text);
  std::string exception() const { return read_exception(*endpoint_.self()); }

  // Takes the result of describe_parting.
  void note_parting(const std::string& parting);
  // The lines that end a message: these sites, and where the ranks have parted before.
  std::string explain(const SitesByRank& sites);

  // A cycle of waits that a thread could still break. A timeout's message repeats it.
  Cycle suspected_cycle();
  void set_suspected_cycle(Cycle cycle);

  // `for_host` leaves out what the peers on this host can read for themselves.
  void publish_waits(const KnownWaits& all, const KnownWaits& for_host);
  // For the watcher's judge: the waits of all ranks in watched calls, and any cycle among them.
  void set_watched_waits(std::vector<ProcessReport::Wait> waits, Cycle cycle);

  // Topic::kJob is answered for the largest job that has been added and still exists.
  void add_job(const std::shared_ptr<const Job>& job);

  // An answerer runs on a thread that serves the network or the arena. Except for Topic::kJob, it
  // must not wait for anything. An empty answer means that there is none.
  // A topic may have several, with different keys, and the first answer counts. Null removes one.
  void set_answerer(Topic topic, Answerer answerer, std::uint64_t key = 0);
  std::string answer(std::string_view question) noexcept;
  // It has no stacks, since those are the language's.
  ProcessReport report();

 private:
  void publish_new_sites() noexcept;
  std::string answer_on_job();
  void set_last_error(const std::string& message);

  ShmEndpoint& endpoint_;
  StatusPage& page_;
  Record record_{page_.record};

  std::mutex mutex_;
  PublishedText waits_on_host_{endpoint_.arena()};
  KnownWaits waits_;
  Cycle suspected_cycle_;
  std::vector<ProcessReport::Wait> watched_waits_;
  Cycle watched_cycle_;
  std::vector<std::string> partings_;
  std::string first_failure_;
  std::vector<std::weak_ptr<const Job>> jobs_;
  std::map<Topic, std::map<std::uint64_t, Answerer>> answerers_;
};

}  // namespace stretto::detail
