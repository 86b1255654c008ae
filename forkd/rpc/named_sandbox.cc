#include "forkd/rpc/named_sandbox.h"

#include <algorithm>

#include "base/error.h"

namespace forkd::daemon {

const std::string* sandbox_named_by(const proto::Request& request,
                                    std::initializer_list<proto::Request::BodyCase> calls) {
  using proto::Request;
  if (std::ranges::count(calls, request.body_case()) == 0) return nullptr;
  switch (request.body_case()) {
    case Request::kExec:
      return &request.exec().sandbox();
    case Request::kAttach:
      return &request.attach().sandbox();
    case Request::kListCommands:
      return &request.list_commands().sandbox();
    case Request::kKill:
      return &request.kill().sandbox();
    case Request::kSteer:
      return &request.steer().sandbox();
    case Request::kFiles:
      return &request.files().sandbox();
    case Request::kConnectPort:
      return &request.connect_port().sandbox();
    case Request::kPublishPort:
      return &request.publish_port().sandbox();
    case Request::kInspect:
      return &request.inspect().id();
    case Request::kLogs:
      return &request.logs().id();
    case Request::kUpdate:
      return &request.update().sandbox();
    case Request::kPause:
      return &request.pause().id();
    case Request::kResume:
      return &request.resume().id();
    case Request::kRemove:
      return &request.remove().id();
    case Request::kCommit:
      return &request.commit().sandbox();
    case Request::kBranch:
      return &request.branch().sandbox();
    case Request::kTokens:
      return &request.tokens().sandbox();
    case Request::kAudit:
      return &request.audit().sandbox();
    default:
      fail(ErrorCode::internal, "request ", static_cast<int>(request.body_case()), " names no sandbox");
  }
}

}  // namespace forkd::daemon
