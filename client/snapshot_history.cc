#include "client/snapshot_history.h"

#include "client/open_call.h"

namespace forkd::client {

proto::Snapshot rollback_snapshot(Connection& connection, const std::string& name) {
  proto::Request request;
  request.mutable_rollback_snapshot()->set_name(name);
  return OpenCall(connection, std::move(request)).receive_whole().snapshot();
}

std::vector<proto::Snapshot> list_all_snapshots(Connection& connection) {
  proto::Request request;
  request.mutable_list_snapshots()->set_all(true);
  const proto::Reply reply = OpenCall(connection, std::move(request)).receive_whole();
  return {reply.snapshots().snapshots().begin(), reply.snapshots().snapshots().end()};
}

}  // namespace forkd::client
