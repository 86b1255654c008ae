#include <catch2/catch.hpp>

#include "base/packet_socket.h"
#include "proto/wire_limits.h"
#include "tests/vmm/fake_guest.h"
#include "vmm/struct_bytes.h"

namespace forkd::test {
namespace {

constexpr uint32_t rx = 0, tx = 1, header_bytes = sizeof(virtio_vsock_hdr);

// The guest's end of the agent's connection, and the daemon's.
struct Link {
  struct Received {
    int op = VIRTIO_VSOCK_OP_INVALID;  // If the device had nothing to deliver.
    bool ends_message = false;
    uint32_t consumed = 0;
    std::string payload;
  };

  void send(uint16_t op, const std::string& payload = "", uint32_t flags = 0) {
    header.op = op;
    header.len = payload.size();
    header.flags = flags;
    send_raw(vmm::struct_bytes(header) + payload);
  }
  void send_raw(const std::string& bytes) {
    driver.submit(tx, {{driver.guest->place(bytes), static_cast<uint32_t>(bytes.size())}});
  }
  // Keeps at most one buffer on offer.
  Received receive() {
    if (driver.queues[rx].offered == seen) driver.submit(rx, {{inbox, page_bytes, Descriptor::writable}});
    if (driver.completed(rx) == seen) return {};
    const auto got = vmm::struct_from<virtio_vsock_hdr>(driver.guest->peek(inbox, header_bytes), "header");
    REQUIRE(driver.completion(rx, seen++).written == header_bytes + got.len);
    return {got.op, (got.flags & VIRTIO_VSOCK_SEQ_EOM) != 0, got.fwd_cnt,
            driver.guest->peek(inbox + header_bytes, got.len)};
  }
  void connect() {
    send(VIRTIO_VSOCK_OP_REQUEST);
    REQUIRE(receive().op == VIRTIO_VSOCK_OP_RESPONSE);
  }

  void host_sends(const std::string& message) const {
    REQUIRE(send_packet(driver.guest->sockets.first.get(), message, Wait::no) == Transfer::done);
    driver.guest->board.pump_agent_socket();
  }
  std::string host_receives() const {
    std::string buffer(max_agent_message_bytes, '\0');
    return std::string(receive_packet(driver.guest->sockets.first.get(), buffer, Wait::no).bytes);
  }

  FakeGuest guest;
  FakeDriver driver{guest, vsock_slot, 3};
  virtio_vsock_hdr header{.src_cid = 3,
                          .dst_cid = 2,
                          .src_port = 1000,
                          .dst_port = agent_vsock_port,
                          .type = VIRTIO_VSOCK_TYPE_SEQPACKET,
                          .buf_alloc = 256 * kib};
  uint64_t inbox = guest.place("");
  uint16_t seen = 0;
};

TEST_CASE_METHOD(Link, "sent packets share an interrupt, long before the driver runs out of descriptors") {
  connect();
  guest.interrupts.clear();
  send(VIRTIO_VSOCK_OP_RW, "one", VIRTIO_VSOCK_SEQ_EOM);
  CHECK(host_receives() == "one");
  CHECK(driver.completed(tx) == 2);
  CHECK(guest.interrupts.empty());
  for (int sent = 1; sent < FakeDriver::queue_size / 4; ++sent) send(VIRTIO_VSOCK_OP_CREDIT_UPDATE);
  CHECK(guest.interrupts.size() == 1);

  // What the guest is to read never waits.
  host_sends("two");
  CHECK(receive().payload == "two");
  CHECK(guest.interrupts.size() == 2);
}

TEST_CASE_METHOD(Link, "the device sends no more than the guest has credit for") {
  header.buf_alloc = 4;
  connect();
  host_sends("abcdef");
  const Received first = receive();
  CHECK(first.payload == "abcd");
  CHECK_FALSE(first.ends_message);
  CHECK(receive().op == VIRTIO_VSOCK_OP_INVALID);

  header.fwd_cnt = 4;
  send(VIRTIO_VSOCK_OP_CREDIT_UPDATE);
  const Received second = receive();
  CHECK(second.payload == "ef");
  CHECK(second.ends_message);
}

TEST_CASE_METHOD(Link, "the guest gets credit when it asks, and unasked before it runs out") {
  connect();
  send(VIRTIO_VSOCK_OP_RW, "abc");
  send(VIRTIO_VSOCK_OP_CREDIT_REQUEST);
  CHECK(receive().consumed == 3);
  send(VIRTIO_VSOCK_OP_RW, std::string(64 * kib, 'x'));
  const Received update = receive();
  CHECK(update.op == VIRTIO_VSOCK_OP_CREDIT_UPDATE);
  CHECK(update.consumed == 3 + 64 * kib);
}

TEST_CASE_METHOD(Link, "a daemon that does not read holds the guest back, and loses nothing") {
  connect();
  const auto message = [](int number) { return cat(number, std::string(60 * kib, 'x')); };
  int sent = 0;
  while (driver.completed(tx) == driver.queues[tx].offered) {
    REQUIRE(sent < 1000);
    send(VIRTIO_VSOCK_OP_RW, message(sent++), VIRTIO_VSOCK_SEQ_EOM);
    receive();
  }
  for (int number = 0; number < sent; ++number) {
    REQUIRE((host_receives() == message(number)));
    guest.board.pump_agent_socket();
  }
  CHECK(driver.completed(tx) == driver.queues[tx].offered);
}

TEST_CASE_METHOD(Link, "messages that are under way in both directions finish in the parent and in a clone") {
  connect();
  send(VIRTIO_VSOCK_OP_RW, "first half, ");
  CHECK(host_receives().empty());
  host_sends(std::string(page_bytes - header_bytes, 'x') + "tail");
  CHECK_FALSE(receive().ends_message);
  send(VIRTIO_VSOCK_OP_CREDIT_REQUEST);

  FakeGuest clone(guest, guest.save());
  if (GENERATE(true, false)) driver.guest = &clone;
  CHECK(receive().op == VIRTIO_VSOCK_OP_CREDIT_UPDATE);
  const Received rest = receive();
  CHECK(rest.payload == "tail");
  CHECK(rest.ends_message);
  send(VIRTIO_VSOCK_OP_RW, "second half", VIRTIO_VSOCK_SEQ_EOM);
  CHECK(host_receives() == "first half, second half");
}

TEST_CASE_METHOD(Link, "a packet for anything but the agent's connection is answered with a reset") {
  connect();
  const virtio_vsock_hdr good = header;
  std::array<virtio_vsock_hdr, 5> strays{good, good, good, good, good};
  strays[0].src_cid = strays[1].dst_cid = 9;
  strays[2].src_port = strays[3].dst_port = 9;
  strays[4].type = VIRTIO_VSOCK_TYPE_STREAM;
  for (const virtio_vsock_hdr& stray : strays) {
    header = stray;
    send(VIRTIO_VSOCK_OP_RW, "stray", VIRTIO_VSOCK_SEQ_EOM);
    CHECK(receive().op == VIRTIO_VSOCK_OP_RST);
  }
  header = good;
  send(VIRTIO_VSOCK_OP_RW, "", VIRTIO_VSOCK_SEQ_EOM);
  send(VIRTIO_VSOCK_OP_RW, "intact", VIRTIO_VSOCK_SEQ_EOM);
  CHECK(host_receives() == "intact");
}

TEST_CASE_METHOD(Link, "an unknown operation ends the connection, and its half message does not reach the next") {
  connect();
  send(VIRTIO_VSOCK_OP_RW, "stale");
  send(99);
  CHECK(receive().op == VIRTIO_VSOCK_OP_RST);
  connect();
  send(VIRTIO_VSOCK_OP_RW, "fresh", VIRTIO_VSOCK_SEQ_EOM);
  CHECK(host_receives() == "fresh");
}

TEST_CASE_METHOD(Link, "replies do not pile up for a guest that takes none") {
  while (driver.completed(tx) == driver.queues[tx].offered) {
    REQUIRE(driver.completed(tx) < 100);
    send(VIRTIO_VSOCK_OP_RW);
  }
  FakeGuest clone(guest, guest.save());
  driver.guest = &clone;
  CHECK(receive().op == VIRTIO_VSOCK_OP_RST);
  CHECK(driver.completed(tx) == driver.queues[tx].offered);
}

TEST_CASE_METHOD(Link, "a packet that is shorter than it says, or an overlong message, stops the guest") {
  connect();
  const auto failure_with = [&](uint32_t length, size_t bytes) {
    header.op = VIRTIO_VSOCK_OP_RW;
    header.len = length;
    return failure_of(ErrorCode::guest_failed, [&] { send_raw(vmm::struct_bytes(header).substr(0, bytes)); });
  };
  CHECK_THAT(failure_with(0, header_bytes - 1), Catch::Contains("too short"));
  CHECK_THAT(failure_with(1, header_bytes), Catch::Contains("too short"));
  CHECK_THAT(failure_with(UINT32_MAX, header_bytes), Catch::Contains("overlong"));
  CHECK(host_receives().empty());
}

TEST_CASE_METHOD(Link, "impossible saved vsock state is refused") {
  const auto failure_with = [&](const std::function<void(proto::VsockState&)>& damage) {
    auto state = guest.save();
    damage(*state.mutable_virtio(vsock_slot)->mutable_vsock());
    return failure_of(ErrorCode::damaged, [&] { guest.board.restore(state); });
  };
  using Catch::Contains;
  const std::string overlong(max_agent_message_bytes + 1, 'x');
  CHECK_THAT(failure_with([&](auto& saved) { saved.set_to_guest(overlong); }), Contains("overlong"));
  CHECK_THAT(failure_with([](auto& saved) { saved.add_control_packets("cut"); }), Contains("wrong size"));
  CHECK_THAT(failure_with([](auto& saved) { saved.set_from_guest_complete(true); }), Contains("cannot reach"));
}

}  // namespace
}  // namespace forkd::test
