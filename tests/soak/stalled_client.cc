#include "tests/soak/stalled_client.h"

#include "base/units.h"

namespace forkd::test {

StalledClient::StalledClient(World& world, uint64_t number) : world_(world), client_(world.socket_path) {
  client::Connection& connection = client_.connection();
  proto::Request request;
  request.mutable_metrics();
  if (number % 3 == 0) {
    client_.listen_to_events();
    for (; replies_due_ < world.plan.unread_replies; ++replies_due_) {
      request.set_id(connection.next_id());
      connection.queue(request);
    }
    connection.write_available();
    world.count("fault: client stalled, reading nothing");
  } else if (number % 3 == 1) {
    request.set_id(connection.next_id());
    append_frame(unsent_, request.SerializeAsString());
    const size_t sent = unsent_.size() / 2;
    write_all(connection.fd(), bytes_of(unsent_).first(sent), "half of a frame");
    unsent_.erase(0, sent);
    replies_due_ = 1;
    world.count("fault: client stalled inside a frame");
  } else {
    request.mutable_boot()->set_vcpus(1);
    request.mutable_boot()->set_memory_bytes(128 * mib);
    request.mutable_boot()->set_disk_bytes(mib);
    request.set_id(connection.start(request));
    request.mutable_boot_part()->set_kernel(std::string(64 * kib, 'k'));
    connection.send(request);
    world.count("fault: client stalled inside an upload");
  }
}

void StalledClient::wake() {
  if (world_.faults.since(Fault::daemon_down, connected_)) return;
  write_all(client_.connection().fd(), bytes_of(unsent_), "the rest of a frame");
  while (replies_due_ > 0) {
    const proto::Reply reply = client_.connection().receive();
    // The first call listens to events, and is told so if it has fallen too far behind.
    if (reply.id() != 1 || reply.error().code() != proto::Error::EXHAUSTED) client::throw_if_error(reply);
    if (reply.has_metrics()) --replies_due_;
  }
}

}  // namespace forkd::test
