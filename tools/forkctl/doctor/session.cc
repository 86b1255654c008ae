#include "tools/forkctl/doctor/session.h"

#include <algorithm>

namespace forkd::forkctl::self_test {
namespace {

proto::SandboxOptions tied_options() {
  proto::SandboxOptions options;
  options.set_remove_on_disconnect(true);
  // The snapshot's defaults may open the network, or set limits that are meant for its workload.
  options.set_no_defaults(true);
  (*options.mutable_labels())["forkctl"] = "self-test";
  return options;
}

}  // namespace

bool Session::check(const std::string& name, const std::function<std::string()>& run) {
  Finding finding{name, Health::ok, ""};
  try {
    finding.detail = run();
  } catch (const Skip& skip) {
    finding = {name, Health::skipped, skip.reason};
  } catch (const Error& error) {
    finding = {name, Health::failure, error.what()};
  }
  while (!sandboxes_.empty()) {
    try {
      remove(std::string(sandboxes_.back()));
    } catch (const Error& error) {
      if (finding.health != Health::failure) finding = {name, Health::failure, error.what()};
    }
  }
  findings_.add(finding);
  return finding.health == Health::ok;
}

std::string Session::own(const proto::Sandbox& sandbox) {
  return sandboxes_.emplace_back(sandbox.id());
}

proto::Sandbox Session::create(const std::string& snapshot) {
  proto::Sandbox sandbox = client_.create(snapshot, tied_options());
  own(sandbox);
  return sandbox;
}

std::string Session::branch(const std::string& sandbox) {
  return own(client_.branch(sandbox, 1, tied_options()).at(0));
}

std::string Session::commit(const std::string& sandbox) {
  proto::CommitRequest request;
  request.set_sandbox(sandbox);
  request.set_draft(true);
  return client_.commit(request).id();
}

void Session::remove(const std::string& sandbox) {
  std::erase(sandboxes_, sandbox);
  client_.remove(sandbox);
}

std::string Session::output(const std::string& sandbox, const std::vector<std::string>& argv) {
  // Enough for the emulated host.
  constexpr uint64_t patience_ms = 120'000;
  proto::Command command = client::make_command(argv);
  command.set_user("0");
  command.set_workdir("/");
  command.set_timeout_ms(patience_ms);
  client::RunResult result = client_.run_command(sandbox, command);
  if (result.timed_out) fail(ErrorCode::timeout, "`", argv.front(), "` hangs in the guest");
  if (result.status != 0) {
    fail(ErrorCode::guest_failed, "`", argv.front(), "` ended with status ", result.status, ": ",
         printable(result.err));
  }
  if (result.out.ends_with('\n')) result.out.pop_back();
  return std::move(result.out);
}

void require_same(const std::string& seen, const std::string& expected, std::string_view what) {
  if (seen != expected) fail(ErrorCode::damaged, what, ": got ", printable(seen), " in place of ", printable(expected));
}

void require_distinct(std::vector<std::string> values, std::string_view what) {
  std::ranges::sort(values);
  const auto twice = std::ranges::adjacent_find(values);
  if (twice != values.end()) fail(ErrorCode::damaged, what, " should differ, and two are ", printable(*twice));
}

}  // namespace forkd::forkctl::self_test
