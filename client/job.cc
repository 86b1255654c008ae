#include "client/job.h"

namespace forkd::client {
namespace {

proto::Request job_request(const std::string& snapshot, const proto::SandboxOptions& options,
                           const proto::Command& command) {
  proto::Request request;
  request.mutable_create()->set_snapshot(snapshot);
  *request.mutable_create()->mutable_options() = options;
  *request.mutable_create()->mutable_command() = command;
  return request;
}

}  // namespace

Job::Job(Connection& connection, const std::string& snapshot, const proto::SandboxOptions& options,
         const proto::Command& command)
    : connection_(connection),
      call_(connection, job_request(snapshot, options, command)),
      sandbox_(std::move(*call_.receive().mutable_sandbox())) {
  if (!call_.ended()) return;
  // A daemon ignores fields that it does not know, and the caller will not learn of this sandbox.
  if (!sandbox_.id().empty()) {
    proto::Request request;
    request.mutable_remove()->set_id(sandbox_.id());
    connection.receive(connection.start(std::move(request)));
  }
  fail(ErrorCode::unsupported, "the daemon is too old to run a command as part of `create`; upgrade it");
}

proto::Exit Job::finish(const ExecStreams& streams) {
  return follow_command(connection_, call_.release(), streams);
}

}  // namespace forkd::client
