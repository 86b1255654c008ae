#include "forkd/sandbox_table.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace forkd::daemon {

SandboxPtr SandboxTable::find(const std::string& id) const {
  constexpr size_t quoted_bytes = 64;
  if (id.empty()) fail(ErrorCode::invalid_argument, "the request names no sandbox");
  const auto fits = [&](auto place) { return place != sandboxes_.end() && place->first.starts_with(id); };
  const auto first = sandboxes_.lower_bound(id);
  if (!fits(first)) {
    fail(ErrorCode::not_found, "there is no sandbox ", printable(id.substr(0, quoted_bytes)), "; see `forkctl ls`");
  }
  if (fits(std::next(first))) fail(ErrorCode::invalid_argument, "several sandboxes have an ID that starts with ", id);
  return first->second;
}

std::vector<SandboxPtr> SandboxTable::matching(const google::protobuf::Map<std::string, std::string>& labels) const {
  std::vector<SandboxPtr> found;
  for (const auto& [id, sandbox] : sandboxes_) {
    const auto& own = sandbox->description.labels();
    const auto has = [&](const auto& label) {
      return own.contains(label.first) && own.at(label.first) == label.second;
    };
    if (sandbox->description.state() != proto::Sandbox::ENDED && std::all_of(labels.begin(), labels.end(), has)) {
      found.push_back(sandbox);
    }
  }
  std::ranges::sort(found, {}, [](const SandboxPtr& sandbox) { return sandbox->description.created_unix_ns(); });
  return found;
}

std::vector<SandboxPtr> SandboxTable::owned_by(uint64_t connection_number) const {
  std::vector<SandboxPtr> found;
  for (auto place = ids_by_owner_.lower_bound({connection_number, ""});
       place != ids_by_owner_.end() && place->first == connection_number; ++place) {
    found.push_back(sandboxes_.at(place->second));
  }
  return found;
}

void SandboxTable::add(const SandboxPtr& sandbox) {
  sandboxes_.emplace(sandbox->id(), sandbox);
  if (sandbox->owner != 0) ids_by_owner_.emplace(sandbox->owner, sandbox->id());
}

void SandboxTable::erase(const Sandbox& sandbox) {
  const std::string id = sandbox.id();
  if (sandbox.description.state() == proto::Sandbox::ENDED) std::erase(ended_, id);
  ids_by_owner_.erase({sandbox.owner, id});
  sandboxes_.erase(id);
}

void SandboxTable::attach(const SandboxPtr& sandbox, std::shared_ptr<pool::Vm> vm, pool::SnapshotPtr base) {
  sandbox->description.set_state(proto::Sandbox::RUNNING);
  sandbox->description.set_vmm_pid(vm->pid());
  sandbox->vm = std::move(vm);
  sandbox->base = std::move(base);
  sandbox->last_console.clear();
  if (sandbox->vm->stop_reason()) return record_end(sandbox);
  sandbox->vm->on_stop([this, weak = std::weak_ptr(sandbox)] { record_end(SandboxPtr(weak)); });
}

void SandboxTable::detach(Sandbox& sandbox, const Error& reason) {
  const auto vm = std::exchange(sandbox.vm, nullptr);
  if (!vm) return;
  sandbox.base.reset();
  sandbox.description.clear_vmm_pid();
  vm->on_stop(nullptr);
  vm->stop(reason);
}

void SandboxTable::record_end(const SandboxPtr& sandbox) {
  const Error reason = *sandbox->vm->stop_reason();
  spdlog::info("sandbox {} ended: {}", sandbox->id(), reason.what());
  sandbox->last_console = sandbox->vm->last_console();
  sandbox->description.set_state(proto::Sandbox::ENDED);
  sandbox->description.set_end_reason(reason.what());
  detach(*sandbox, reason);

  // Its console outlives its owner, who may want to know what happened.
  ids_by_owner_.erase({sandbox->owner, sandbox->id()});
  ended_.push_back(sandbox->id());
  if (ended_.size() > max_ended) erase(*sandboxes_.at(ended_.front()));
}

}  // namespace forkd::daemon
