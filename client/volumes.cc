#include "client/volumes.h"

#include "client/whole_reply.h"
#include "proto/wire_limits.h"

namespace forkd::client {
namespace {

proto::Reply next_good_reply(Connection& connection, uint64_t call) {
  proto::Reply reply = connection.receive(call);
  throw_if_error(reply);
  return reply;
}

void set_volume(proto::CreateVolumeRequest& request, const std::string& name, uint64_t size_bytes) {
  request.set_name(name);
  request.set_size_bytes(size_bytes);
}

void refer_to_volume(proto::VolumeRef& reference, const std::string& name, uint64_t wait_ms) {
  reference.set_name(name);
  reference.set_wait_ms(wait_ms);
}

// Runs a part of the caller's, which may throw while the call is open.
void within_call(Connection& connection, uint64_t call, const std::function<void()>& step) {
  try {
    step();
  } catch (...) {
    connection.abandon(call);
    throw;
  }
}

}  // namespace

proto::Volume create_volume(Connection& connection, const std::string& name, uint64_t size_bytes) {
  proto::Request request;
  set_volume(*request.mutable_create_volume(), name, size_bytes);
  return next_good_reply(connection, connection.start(request)).volume();
}

std::vector<proto::Volume> list_volumes(Connection& connection) {
  proto::Request request;
  request.mutable_list_volumes();
  const proto::VolumeList list = receive_whole(connection, connection.start(request)).volumes();
  return {list.volumes().begin(), list.volumes().end()};
}

void remove_volume(Connection& connection, const std::string& name, uint64_t wait_ms) {
  proto::Request request;
  refer_to_volume(*request.mutable_remove_volume(), name, wait_ms);
  next_good_reply(connection, connection.start(request));
}

void export_volume(Connection& connection, const std::string& name, uint64_t wait_ms,
                   const std::function<void(const proto::Volume&)>& begin, const TakeVolumeData& take) {
  proto::Request request;
  refer_to_volume(*request.mutable_export_volume(), name, wait_ms);
  const uint64_t call = connection.start(request);
  for (;;) {
    const proto::Reply reply = next_good_reply(connection, call);
    if (reply.last()) return;
    within_call(connection, call, [&] {
      if (reply.has_volume()) begin(reply.volume());
      if (reply.has_volume_data()) take(reply.volume_data().offset(), reply.volume_data().bytes());
    });
  }
}

proto::Volume import_volume(Connection& connection, const std::string& name, uint64_t size_bytes,
                            const std::function<void(const TakeVolumeData&)>& upload) {
  proto::Request request;
  set_volume(*request.mutable_import_volume(), name, size_bytes);
  const uint64_t call = connection.start(request);
  next_good_reply(connection, call);

  request.set_id(call);
  proto::VolumeData& data = *request.mutable_volume_data();
  const TakeVolumeData send = [&](uint64_t offset, std::string_view bytes) {
    for (size_t done = 0; done < bytes.size(); done += max_volume_data_bytes) {
      data.set_offset(offset + done);
      data.set_bytes(std::string(bytes.substr(done, max_volume_data_bytes)));
      connection.send(request);
      connection.read_available();
      if (const auto early = connection.take(call)) throw_if_error(*early);
    }
  };
  within_call(connection, call, [&] { upload(send); });
  data.Clear();
  data.set_end(true);
  connection.send(request);
  return next_good_reply(connection, call).volume();
}

}  // namespace forkd::client
