#include "forkd/audit/changes.h"

#include <boost/json/array.hpp>

namespace forkd::audit {
namespace {

constexpr std::chrono::seconds time_limit(30);
constexpr size_t max_path_bytes = 4 * mib;
constexpr size_t max_answers = 256;

Fields sort_by_kind(const proto::ChangedPaths& paths) {
  boost::json::array created, written, removed;
  for (const proto::FileChange& change : paths.changes()) {
    const auto kind = change.kind();
    (kind == proto::FileChange::CREATED   ? created
     : kind == proto::FileChange::REMOVED ? removed
                                          : written)
        .emplace_back(change.path());
  }
  Fields fields;
  fields["created"] = std::move(created);
  fields["written"] = std::move(written);
  fields["removed"] = std::move(removed);
  return fields;
}

// Returns why the list is incomplete, if it is.
Task<std::string> write_changes(Trail& trail, std::shared_ptr<pool::Vm> vm, pool::AgentLink::Answer tracking) {
  const auto deadline = Clock::now() + time_limit;
  co_await tracking.get(time_limit);
  proto::HostMessage request;
  request.mutable_take_changes();
  bool overflowed = false;
  for (size_t bytes = 0, answers = 0; bytes < max_path_bytes && answers < max_answers; ++answers) {
    const pool::AgentLink::Answer pending = vm->agent().ask(request);
    const proto::GuestMessage answer = co_await pending.get(deadline - Clock::now());
    if (!answer.has_changed_paths()) co_return "the guest's agent broke the protocol";
    const proto::ChangedPaths& paths = answer.changed_paths();
    trail.write("changes", sort_by_kind(paths));
    overflowed = overflowed || paths.overflowed();
    if (!paths.more()) co_return overflowed ? "more paths changed than the guest's agent can note" : "";
    bytes += paths.ByteSizeLong();
  }
  co_return "too many paths changed";
}

}  // namespace

void track_changes(Trail& trail) {
  if (!trail.sandbox().options.audit_changes()) return;
  proto::HostMessage request;
  request.mutable_track_changes();
  try {
    // Nothing waits for the answer: the agent serves this ahead of any command.
    trail.tracking = trail.sandbox().vm->agent().ask(std::move(request));
  } catch (const Error& error) {
    trail.write("changes", {{"incomplete", error.what()}});
  }
}

Task<> collect_changes(TrailPtr trail) {
  const auto permit = co_await trail->collectors.acquire();
  if (!trail->tracking || !trail->sandbox().vm) co_return;
  const pool::AgentLink::Answer tracking = *std::exchange(trail->tracking, std::nullopt);
  std::string incomplete;
  try {
    incomplete = co_await write_changes(*trail, trail->sandbox().vm, tracking);
  } catch (const Error& error) {
    // The probe guest sends a code alone.
    incomplete = *error.what() != '\0' ? error.what() : "the guest's agent cannot tell";
  }
  if (!incomplete.empty()) trail->write("changes", {{"incomplete", incomplete}});
  // A pause can fail, and the sandbox then runs on.
  if (!trail->sandbox().state.is(daemon::Phase::removing) && trail->sandbox().vm) trail->tracking = tracking;
}

void note_uncollected_changes(Trail& trail) {
  if (!std::exchange(trail.tracking, std::nullopt)) return;
  trail.write("changes", {{"incomplete", "the sandbox ended before they could be collected"}});
}

}  // namespace forkd::audit
