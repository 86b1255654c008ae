#include "client/volumes.h"

#include "client/open_call.h"
#include "proto/wire_limits.h"

namespace forkd::client {
namespace {

void set_volume(proto::CreateVolumeRequest& request, const std::string& name, uint64_t size_bytes) {
  request.set_name(name);
  request.set_size_bytes(size_bytes);
}

void refer_to_volume(proto::VolumeRef& reference, const std::string& name, uint64_t wait_ms) {
  reference.set_name(name);
  reference.set_wait_ms(wait_ms);
}

}  // namespace

proto::Volume create_volume(Connection& connection, const std::string& name, uint64_t size_bytes) {
  proto::Request request;
  set_volume(*request.mutable_create_volume(), name, size_bytes);
  return OpenCall(connection, request).receive_whole().volume();
}

std::vector<proto::Volume> list_volumes(Connection& connection) {
  proto::Request request;
  request.mutable_list_volumes();
  const proto::VolumeList list = OpenCall(connection, request).receive_whole().volumes();
  return {list.volumes().begin(), list.volumes().end()};
}

void remove_volume(Connection& connection, const std::string& name, uint64_t wait_ms) {
  proto::Request request;
  refer_to_volume(*request.mutable_remove_volume(), name, wait_ms);
  OpenCall(connection, request).receive_whole();
}

void export_volume(Connection& connection, const std::string& name, uint64_t wait_ms,
                   const std::function<void(const proto::Volume&)>& begin, const TakeVolumeData& take) {
  proto::Request request;
  refer_to_volume(*request.mutable_export_volume(), name, wait_ms);
  OpenCall call(connection, request);
  for (proto::Reply reply = call.receive(); !reply.last(); reply = call.receive()) {
    if (reply.has_volume()) begin(reply.volume());
    if (reply.has_volume_data()) take(reply.volume_data().offset(), reply.volume_data().bytes());
  }
}

proto::Volume import_volume(Connection& connection, const std::string& name, uint64_t size_bytes,
                            const std::function<void(const TakeVolumeData&)>& upload) {
  proto::Request request;
  set_volume(*request.mutable_import_volume(), name, size_bytes);
  OpenCall call(connection, request);
  call.receive();

  upload([&](uint64_t offset, std::string_view bytes) {
    for (size_t done = 0; done < bytes.size(); done += max_volume_data_bytes) {
      proto::Request part;
      part.mutable_volume_data()->set_offset(offset + done);
      part.mutable_volume_data()->set_bytes(std::string(bytes.substr(done, max_volume_data_bytes)));
      call.upload(std::move(part));
    }
  });
  request.mutable_volume_data()->set_end(true);
  call.send(request);
  return call.receive_whole().volume();
}

}  // namespace forkd::client
