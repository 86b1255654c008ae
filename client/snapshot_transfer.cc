#include "client/snapshot_transfer.h"

#include "base/units.h"

namespace forkd::client {
namespace {

constexpr size_t import_piece_bytes = 1 * mib;

proto::Request export_request(const std::string& snapshot) {
  proto::Request request;
  request.mutable_export_snapshot()->set_snapshot(snapshot);
  return request;
}

proto::Request import_request(const proto::ImportSnapshotRequest& body) {
  proto::Request request;
  *request.mutable_import_snapshot() = body;
  return request;
}

}  // namespace

TransferCall::TransferCall(Client& client, proto::Request request)
    : connection_(client.connection()), id_(connection_.start(std::move(request))) {}

TransferCall::~TransferCall() {
  try {
    if (!ended_) connection_.abandon(id_);
  } catch (const std::exception&) {
    // A broken connection cancels its calls too.
    return;
  }
}

void TransferCall::send(proto::TransferPart part) {
  connection_.read_available();
  if (auto early = connection_.take(id_)) accept(std::move(*early), proto::Reply::kError);
  proto::Request request;
  request.set_id(id_);
  *request.mutable_transfer_part() = std::move(part);
  connection_.send(request);
}

proto::Reply TransferCall::receive(proto::Reply::BodyCase expected) {
  return accept(connection_.receive(id_), expected);
}

proto::Reply TransferCall::finish(proto::Reply::BodyCase expected) {
  proto::TransferPart part;
  part.set_end(true);
  send(std::move(part));
  return receive(expected);
}

proto::Reply TransferCall::accept(proto::Reply reply, proto::Reply::BodyCase expected) {
  ended_ = reply.last();
  throw_if_error(reply);
  if (reply.body_case() != expected) fail(ErrorCode::internal, "the daemon's reply does not fit the transfer");
  return reply;
}

SnapshotExport::SnapshotExport(Client& client, const std::string& snapshot)
    : call_(client, export_request(snapshot)),
      snapshot_(call_.receive(proto::Reply::kSnapshot).snapshot()),
      bundle_(call_.receive(proto::Reply::kTransferPart).transfer_part().bundle()) {}

std::string SnapshotExport::read(const std::string& digest, uint64_t offset) {
  proto::TransferPart part;
  part.mutable_read()->set_digest(digest);
  part.mutable_read()->set_offset(offset);
  call_.send(std::move(part));
  proto::Reply reply = call_.receive(proto::Reply::kTransferPart);
  if (reply.transfer_part().data().empty()) fail(ErrorCode::internal, "the daemon sent nothing of ", digest);
  return std::move(*reply.mutable_transfer_part()->mutable_data());
}

void SnapshotExport::finish() {
  call_.finish(proto::Reply::kDone);
}

SnapshotImport::SnapshotImport(Client& client, const proto::ImportSnapshotRequest& request, std::string bundle)
    : call_(client, import_request(request)) {
  proto::TransferPart part;
  part.set_bundle(std::move(bundle));
  call_.send(std::move(part));
  const proto::Reply reply = call_.receive(proto::Reply::kTransferPart);
  const auto& digests = reply.transfer_part().missing().digests();
  missing_.assign(digests.begin(), digests.end());
}

void SnapshotImport::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const std::string_view piece = bytes.substr(0, import_piece_bytes - unsent_.size());
    unsent_ += piece;
    bytes.remove_prefix(piece.size());
    if (unsent_.size() == import_piece_bytes) flush();
  }
}

void SnapshotImport::flush() {
  proto::TransferPart part;
  part.set_data(std::exchange(unsent_, {}));
  call_.send(std::move(part));
}

proto::Snapshot SnapshotImport::finish() {
  if (!unsent_.empty()) flush();
  return call_.finish(proto::Reply::kSnapshot).snapshot();
}

}  // namespace forkd::client
