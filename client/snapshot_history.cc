#include "client/snapshot_history.h"

#include "client/whole_reply.h"

namespace forkd::client {

proto::Snapshot rollback_snapshot(Connection& connection, const std::string& name) {
  proto::Request request;
  request.mutable_rollback_snapshot()->set_name(name);
  return receive_whole(connection, connection.start(std::move(request))).snapshot();
}

std::vector<proto::Snapshot> list_all_snapshots(Connection& connection) {
  proto::Request request;
  request.mutable_list_snapshots()->set_all(true);
  const proto::Reply reply = receive_whole(connection, connection.start(std::move(request)));
  return {reply.snapshots().snapshots().begin(), reply.snapshots().snapshots().end()};
}

}  // namespace forkd::client
