#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "record/record.h"
#include "watch/logged_call.h"

namespace stretto::detail::watch {

// Writes watched calls to the process's record. The file of STRETTO_TRACE is named after the
// watcher's group, whose set-up the program does not wait for, so the first calls are kept until
// then. The CallLog's mutex guards it.
class CallRecorder {
 public:
  explicit CallRecorder(Record& record) : record_(record) {}

  void start(bool has_file, std::uint64_t world_id);

  void note_issue(const std::shared_ptr<LoggedCall>& call);
  void note_wait(const LoggedCall& call);
  void note_end(const LoggedCall& call);

 private:
  void write_issue(LoggedCall& call);
  void write_start(const LoggedCall& call);

  Record& record_;
  bool has_started_ = false;
  bool has_file_ = false;
  std::uint64_t world_id_ = 0;
  std::vector<std::shared_ptr<LoggedCall>> early_;
};

}  // namespace stretto::detail::watch
