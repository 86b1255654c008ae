#include "client/snapshot_history.h"

namespace forkd::client {
namespace {

proto::Reply sole_reply(Connection& connection, proto::Request request) {
  proto::Reply reply = connection.receive(connection.start(std::move(request)));
  throw_if_error(reply);
  return reply;
}

}  // namespace

proto::Snapshot rollback_snapshot(Connection& connection, const std::string& name) {
  proto::Request request;
  request.mutable_rollback_snapshot()->set_name(name);
  return sole_reply(connection, std::move(request)).snapshot();
}

std::vector<proto::Snapshot> list_all_snapshots(Connection& connection) {
  proto::Request request;
  request.mutable_list_snapshots()->set_all(true);
  const proto::Reply reply = sole_reply(connection, std::move(request));
  return {reply.snapshots().snapshots().begin(), reply.snapshots().snapshots().end()};
}

}  // namespace forkd::client
