#include "forkd/sandbox/table.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace forkd::daemon {
namespace {

SandboxPtr find_by_prefix(const SandboxTable::Sandboxes& sandboxes, const Tenant& caller, const std::string& prefix) {
  SandboxPtr found;
  for (auto place = sandboxes.lower_bound(prefix); place != sandboxes.end() && place->first.starts_with(prefix);
       ++place) {
    if (!caller.can_see(place->second->tenant)) continue;
    if (found) fail(ErrorCode::invalid_argument, "several sandboxes have an ID that starts with ", prefix);
    found = place->second;
  }
  return found;
}

template <typename Wanted>
std::vector<SandboxPtr> oldest_first(const SandboxTable::Sandboxes& sandboxes, Wanted wanted) {
  std::vector<SandboxPtr> found;
  for (const auto& [id, sandbox] : sandboxes) {
    if (wanted(*sandbox)) found.push_back(sandbox);
  }
  std::ranges::sort(found, {}, [](const SandboxPtr& sandbox) { return sandbox->description.created_unix_ns(); });
  return found;
}

template <typename Index>
std::vector<SandboxPtr> look_up(const Index& index, const typename Index::key_type& key) {
  const auto found = index.find(key);
  if (found == index.end()) return {};
  return oldest_first(found->second, [](const Sandbox&) { return true; });
}

template <typename Index>
void remove_from(Index& index, const typename Index::key_type& key, const std::string& id) {
  const auto found = index.find(key);
  if (found == index.end()) return;
  found->second.erase(id);
  if (found->second.empty()) index.erase(found);
}

}  // namespace

SandboxPtr SandboxTable::find(const Tenant& caller, const std::string& id) const {
  constexpr size_t quoted_bytes = 64;
  if (id.empty()) fail(ErrorCode::invalid_argument, "the request names no sandbox");
  for (const Sandboxes* sandboxes : {&living_, &ended_}) {
    if (SandboxPtr found = find_by_prefix(*sandboxes, caller, id)) return found;
  }
  fail(ErrorCode::not_found, "there is no sandbox ", printable(id.substr(0, quoted_bytes)), "; see `forkctl ls`");
}

const SandboxTable::Sandboxes& SandboxTable::of_tenant(const Tenant& tenant) const {
  static const Sandboxes none;
  const auto found = by_tenant_.find(&tenant);
  return found == by_tenant_.end() ? none : found->second;
}

std::vector<SandboxPtr> SandboxTable::running() const {
  return oldest_first(living_,
                      [](const Sandbox& sandbox) { return sandbox.state() == proto::Sandbox::RUNNING && sandbox.vm; });
}

std::vector<SandboxPtr> SandboxTable::matching(const Tenant& caller,
                                               const google::protobuf::Map<std::string, std::string>& labels) const {
  return oldest_first(caller.admin ? living_ : of_tenant(caller), [&](const Sandbox& sandbox) {
    const auto& own = sandbox.description.labels();
    const auto has = [&](const auto& label) {
      return own.contains(label.first) && own.at(label.first) == label.second;
    };
    return std::all_of(labels.begin(), labels.end(), has);
  });
}

std::vector<SandboxPtr> SandboxTable::owned_by(uint64_t connection_number) const {
  return look_up(by_owner_, connection_number);
}

std::vector<SandboxPtr> SandboxTable::made_with_key(const Tenant& tenant, const std::string& idempotency_key) const {
  return look_up(by_key_, {&tenant, idempotency_key});
}

void SandboxTable::add(const SandboxPtr& sandbox) {
  const std::string& id = sandbox->id();
  living_[id] = sandbox;
  by_tenant_[&sandbox->tenant][id] = sandbox;
  if (sandbox->owner != 0) by_owner_[sandbox->owner][id] = sandbox;
  if (!sandbox->origin.key().empty()) by_key_[{&sandbox->tenant, sandbox->origin.key()}][id] = sandbox;
}

void SandboxTable::attach(Sandbox& sandbox, std::shared_ptr<pool::Vm> vm, pool::SnapshotPtr base) {
  sandbox.vm = std::move(vm);
  sandbox.base = std::move(base);
  write_down(sandbox, sandbox.record());
  sandbox.vm->outlive_daemon();
  sandbox.vm->start_times().mark(StartStep::journalled);
}

void SandboxTable::write_down(const Sandbox& sandbox, proto::SandboxRecord record) {
  proto::JournalEntry entry;
  entry.set_id(sandbox.id());
  *entry.mutable_vm() = sandbox.vm->record();
  entry.set_base_snapshot_id(sandbox.base->id());
  *entry.mutable_record() = std::move(record);
  journal_.put(std::move(entry));
}

void SandboxTable::detach(Sandbox& sandbox, const Error& reason) {
  if (const auto vm = std::exchange(sandbox.vm, nullptr)) {
    vm->on_stop(nullptr);
    vm->stop(reason);
  }
  journal_.erase(sandbox.id());
  sandbox.base.reset();
  sandbox.requested.reset();
  sandbox.description.clear_vmm_pid();
  sandbox.halted = sandbox.disk_held = false;
  sandbox.pause_problem.clear();
  sandbox.describe_wait();
  std::exchange(sandbox.residence, {});
}

void SandboxTable::keep(Sandbox& sandbox) {
  if (sandbox.owner == 0 && sandbox.state() != proto::Sandbox::ENDED && !sandbox.removed) return;
  sandbox.running_vm();
  if (sandbox.pausing) fail(ErrorCode::conflict, "sandbox ", sandbox.id(), " is pausing");
  proto::SandboxRecord record = sandbox.record();
  record.mutable_options()->clear_remove_on_disconnect();
  write_down(sandbox, std::move(record));
  sandbox.options.clear_remove_on_disconnect();
  remove_from(by_owner_, std::exchange(sandbox.owner, 0), sandbox.id());
}

void SandboxTable::start(const SandboxPtr& sandbox, proto::Event::Kind kind) {
  mark_running(sandbox);
  announce(kind, sandbox);
  watch(sandbox);
}

void SandboxTable::start_new(const std::vector<SandboxPtr>& sandboxes, const std::function<void()>& reply) {
  for (const SandboxPtr& sandbox : sandboxes) mark_running(sandbox);
  // Of one that has died already, the reply is to say so.
  const bool all_run = std::ranges::none_of(sandboxes, [](const auto& each) { return !!each->vm->stop_reason(); });
  if (all_run) reply();
  for (const SandboxPtr& sandbox : sandboxes) {
    announce(proto::Event::CREATED, sandbox);
    watch(sandbox);
  }
  if (!all_run) reply();
}

void SandboxTable::mark_running(const SandboxPtr& sandbox) {
  sandbox->description.set_state(proto::Sandbox::RUNNING);
  sandbox->description.clear_cause();
  sandbox->description.set_vmm_pid(sandbox->vm->pid());
  sandbox->paused_snapshot_id.clear();
  sandbox->last_console.clear();
  sandbox->unready = false;
  sandbox->last_active = Clock::now();
  sandbox->cpu_accounted = {};
  add(sandbox);
}

void SandboxTable::watch(const SandboxPtr& sandbox) {
  const auto end_with_vm = [this, weak = std::weak_ptr(sandbox)] {
    const SandboxPtr failed(weak);
    failed->last_console = failed->vm->last_console();
    end(failed, proto::Sandbox::FAILURE, failed->vm->stop_reason()->what());
  };
  if (sandbox->vm->stop_reason()) return end_with_vm();
  sandbox->vm->on_stop(end_with_vm);
}

void SandboxTable::mark_paused(const SandboxPtr& sandbox, std::string snapshot_id, proto::Sandbox::Cause cause) {
  const char* why = cause == proto::Sandbox::MEMORY ? " because the host ran short of memory" : "";
  detach(*sandbox, Error(ErrorCode::conflict, cat("sandbox ", sandbox->id(), " was paused", why)));
  sandbox->paused_snapshot_id = std::move(snapshot_id);
  sandbox->description.set_state(proto::Sandbox::PAUSED);
  sandbox->description.set_cause(cause);
  sandbox->description.clear_private_memory_bytes();
  sandbox->description.clear_written_disk_bytes();
  add(sandbox);
  announce(proto::Event::PAUSED, sandbox);
}

void SandboxTable::end(const SandboxPtr& sandbox, proto::Sandbox::Cause cause, const std::string& reason) {
  if (sandbox->state() == proto::Sandbox::ENDED) return;
  const std::string& id = sandbox->id();
  const bool asked_for = cause == proto::Sandbox::REQUEST || cause == proto::Sandbox::DISCONNECT;
  spdlog::log(asked_for ? spdlog::level::debug : spdlog::level::info, "sandbox {} ended: {}", id, reason);
  sandbox->description.set_state(proto::Sandbox::ENDED);
  sandbox->description.set_cause(cause);
  sandbox->description.set_end_reason(reason);
  sandbox->description.clear_expires_unix_ns();
  detach(*sandbox, Error(ErrorCode::cancelled, cat("sandbox ", id, " has ended: ", reason)));
  std::exchange(sandbox->existence, {});
  sandbox->volumes.release();

  ended_[id] = sandbox;
  ended_order_.push_back(id);
  living_.erase(id);
  remove_from(by_tenant_, &sandbox->tenant, id);
  remove_from(by_owner_, sandbox->owner, id);
  remove_from(by_key_, {&sandbox->tenant, sandbox->origin.key()}, id);
  announce(proto::Event::ENDED, sandbox);
  // Its variables may be secrets.
  sandbox->options.Clear();
  if (ended_order_.size() <= max_ended) return;
  ended_.erase(ended_order_.front());
  ended_order_.pop_front();
}

void SandboxTable::announce(proto::Event::Kind kind, const SandboxPtr& sandbox) const {
  for (const Observer& observer : observers_) observer(kind, sandbox);
}

}  // namespace forkd::daemon
