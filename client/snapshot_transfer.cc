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

void send_part(OpenCall& call, proto::TransferPart part) {
  proto::Request request;
  *request.mutable_transfer_part() = std::move(part);
  call.upload(std::move(request));
}

proto::Reply expect_reply(OpenCall& call, proto::Reply::BodyCase expected) {
  proto::Reply reply = call.receive();
  if (reply.body_case() != expected) fail(ErrorCode::internal, "the daemon's reply does not fit the transfer");
  return reply;
}

proto::Reply end_transfer(OpenCall& call, proto::Reply::BodyCase expected) {
  proto::TransferPart part;
  part.set_end(true);
  send_part(call, std::move(part));
  return expect_reply(call, expected);
}

}  // namespace

SnapshotExport::SnapshotExport(Client& client, const std::string& snapshot)
    : call_(client.connection(), export_request(snapshot)),
      snapshot_(expect_reply(call_, proto::Reply::kSnapshot).snapshot()),
      bundle_(expect_reply(call_, proto::Reply::kTransferPart).transfer_part().bundle()) {}

std::string SnapshotExport::read(const std::string& digest, uint64_t offset) {
  proto::TransferPart part;
  part.mutable_read()->set_digest(digest);
  part.mutable_read()->set_offset(offset);
  send_part(call_, std::move(part));
  proto::Reply reply = expect_reply(call_, proto::Reply::kTransferPart);
  if (reply.transfer_part().data().empty()) fail(ErrorCode::internal, "the daemon sent nothing of ", digest);
  return std::move(*reply.mutable_transfer_part()->mutable_data());
}

void SnapshotExport::finish() {
  end_transfer(call_, proto::Reply::kDone);
}

SnapshotImport::SnapshotImport(Client& client, const proto::ImportSnapshotRequest& request, std::string bundle)
    : call_(client.connection(), import_request(request)) {
  proto::TransferPart part;
  part.set_bundle(std::move(bundle));
  send_part(call_, std::move(part));
  const proto::Reply reply = expect_reply(call_, proto::Reply::kTransferPart);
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
  send_part(call_, std::move(part));
}

proto::Snapshot SnapshotImport::finish() {
  if (!unsent_.empty()) flush();
  return end_transfer(call_, proto::Reply::kSnapshot).snapshot();
}

}  // namespace forkd::client
