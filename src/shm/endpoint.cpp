#include "shm/endpoint.h"

#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <future>
#include <new>
#include <string>
#include <utility>

#include "base/text.h"

namespace stretto::detail {
namespace {

std::uint64_t pid_namespace() {
  struct stat status = {};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

}  // namespace

bool Process::stopped() const {
  if (header_->pid_namespace != pid_namespace()) return false;
  std::string line;
  std::getline(std::ifstream(cat("/proc/", header_->pid, "/stat")), line);
  const std::size_t state = line.rfind(") ") + 2;
  return state < line.size() && (line[state] == 'T' || line[state] == 't');
}

// The same system call also reads the arena's random id. A match shows that the pid names the right
// process, which it might not after a reuse of the pid, or in another pid namespace.
bool Process::read(std::byte* to, const std::byte* from, std::size_t bytes) const {
  std::uint64_t id = 0;
  const std::array<iovec, 2> local = {{{&id, sizeof id}, {to, bytes}}};
  const std::array<iovec, 2> remote = {
      {{const_cast<std::uint64_t*>(header_->id_in_owner), sizeof id},
       {const_cast<std::byte*>(from), bytes}}};
  const ssize_t read =
      process_vm_readv(header_->pid, local.data(), local.size(), remote.data(), remote.size(), 0);
  return std::cmp_equal(read, sizeof id + bytes) && id == header_->id;
}

std::shared_ptr<Process> ProcessTable::find(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = processes_.find(id);
  return found == processes_.end() ? nullptr : found->second.lock();
}

std::shared_ptr<Process> ProcessTable::add(std::shared_ptr<Process> process) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(processes_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Process>& entry = processes_[process->header().id];
  if (auto earlier = entry.lock()) return earlier;
  entry = process;
  return process;
}

ShmEndpoint::ShmEndpoint(std::shared_ptr<ProcessTable> process_table)
    : process_table_(std::move(process_table)),
      address_{random_id(), random_id()},
      server_(address_) {
  const Range first = arena_.allocate(sizeof(ArenaHeader), sizeof(ArenaHeader));
  ArenaHeader* header = new (arena_.mapping()->at(first.offset)) ArenaHeader;
  header->id = address_.id;
  header->secret = address_.secret;
  header->pid_namespace = pid_namespace();
  header->pid = getpid();
  header->id_in_owner = &header->id;
  self_ = process_table_->add(std::make_shared<Process>(arena_.mapping()));

  const auto holding = std::make_shared<std::promise<void>>();
  const auto held = holding->get_future();
  thread_ = start_thread("stretto-life", [this, header, holding] {
    header->liveness.hold();
    holding->set_value();
    server_.serve(self_->mapping().descriptor(), [this](std::string_view question) {
      const std::scoped_lock lock(answerer_mutex_);
      return answerer_ ? answerer_(question) : "";
    });
    // The program may have closed the socket behind our back; the process is still alive then.
    stopping_.wait(false);
    header->liveness.announce(ExitState::kClean, true);
    header->liveness.let_go();
  });
  held.wait();
}

ShmEndpoint::~ShmEndpoint() {
  server_.stop();
  stopping_ = true;
  stopping_.notify_one();
  thread_.join();
}

void ShmEndpoint::set_answerer(Answerer answerer) {
  const std::scoped_lock lock(answerer_mutex_);
  answerer_ = std::move(answerer);
}

std::optional<std::shared_ptr<Process>> ShmEndpoint::attach(ShmAddress address) {
  if (auto known = process_table_->find(address.id)) return known;
  auto file = fetch_descriptor(address);
  if (!file) return std::nullopt;
  if (!*file) return nullptr;
  return process_table_->add(
      std::make_shared<Process>(std::make_shared<Mapping>(std::move(*file))));
}

}  // namespace stretto::detail
