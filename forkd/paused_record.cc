#include "forkd/paused_record.h"

#include <spdlog/spdlog.h>

#include "proto/sandbox.pb.h"

namespace forkd::daemon {
namespace {

constexpr uint32_t paused_record_version = 1;

}  // namespace

std::string make_paused_record(const Sandbox& sandbox) {
  proto::PausedSandbox record;
  record.set_version(paused_record_version);
  *record.mutable_sandbox() = sandbox.description;
  record.mutable_sandbox()->clear_vmm_pid();
  *record.mutable_options() = sandbox.options;
  return record.SerializeAsString();
}

SandboxPtr read_paused_record(const snapshot::Store::Pin& pin) {
  proto::PausedSandbox record;
  std::string problem = pin.problem;
  if (problem.empty() && !record.ParseFromString(pin.record)) problem = "its record is malformed";
  if (problem.empty() && record.version() > paused_record_version) problem = "a newer version of forkd paused it";

  auto sandbox = std::make_shared<Sandbox>();
  if (problem.empty()) {
    sandbox->description = record.sandbox();
    sandbox->options = record.options();
    sandbox->paused_snapshot_id = pin.snapshot_id;
  } else {
    spdlog::warn("sandbox {} cannot be resumed: {}", pin.key, problem);
    sandbox->description.set_end_reason(printable(problem));
  }
  sandbox->description.set_id(pin.key);
  sandbox->description.set_state(proto::Sandbox::PAUSED);
  return sandbox;
}

}  // namespace forkd::daemon
