// Virtqueues and registers, by way of the entropy device; the balloon; the serial port.
#include <linux/serial_reg.h>
#include <linux/virtio_config.h>
#include <linux/virtio_mmio.h>

#include <catch2/catch.hpp>

#include "tests/vmm/fake_guest.h"

namespace forkd::test {
namespace {

using Catch::Contains;
namespace layout = layout;

struct Entropy {
  FakeGuest guest;
  FakeDriver driver{guest, rng_slot, 1};
  uint64_t buffer = guest.place("");

  void request() { driver.submit(0, {{buffer, 32, Descriptor::writable}}); }
};

void port_out(FakeGuest& guest, uint16_t port, uint8_t value) {
  guest.board.port(vmm::Access::write, port, std::as_writable_bytes(std::span(&value, 1)));
}

int port_in(FakeGuest& guest, uint16_t port) {
  uint8_t value = 0;
  guest.board.port(vmm::Access::read, port, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

void print(FakeGuest& guest, std::string_view text) {
  for (const char letter : text) port_out(guest, layout::serial_port, letter);
}

TEST_CASE_METHOD(Entropy, "a request is answered with bounded work, and interrupts unless the driver declines") {
  driver.submit(0, {{buffer, gib, Descriptor::writable}});
  CHECK(driver.completion(0, 0).written == page_bytes);
  CHECK(guest.peek(buffer, 32) != std::string(32, '\0'));
  CHECK(driver.read(VIRTIO_MMIO_INTERRUPT_STATUS) == VIRTIO_MMIO_INT_VRING);
  driver.write(VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);

  guest.poke(driver.queues[0].available, "\1");
  request();
  CHECK(driver.completed(0) == 2);
  CHECK(driver.read(VIRTIO_MMIO_INTERRUPT_STATUS) == 0);
  CHECK(guest.interrupts == std::vector<uint32_t>{layout::first_gsi_above_pic + rng_slot});
}

TEST_CASE_METHOD(Entropy, "a malformed chain stops the guest before anything is written") {
  constexpr uint16_t out = Descriptor::writable, more = Descriptor::writable | Descriptor::chained;
  const std::vector<std::pair<std::string, std::vector<Descriptor>>> cases{
      {"loops", {{buffer, 8, more, 1}, {buffer, 8, more, 0}}},
      {"named descriptor 16", {{buffer, 8, more, FakeDriver::queue_size}}},
      {"longer than 4 GiB", {{gib, 2 * gib, more, 1}, {gib, 2 * gib, out}}},
      {"outside its memory", {{layout::hole_start - 4, 8, out}}},
      {"outside its memory", {{layout::hole_end - 4, 8, out}}},
      {"outside its memory", {{layout::hole_end + FakeGuest::high_bytes - 4, 8, out}}},
      {"outside its memory", {{UINT64_MAX - 3, 8, out}}},
      {"indirect", {{buffer, 16, Descriptor::indirect}}},
      {"readable descriptor after", {{buffer, 8, more, 1}, {buffer, 8}}}};
  for (const auto& bad : cases) {
    driver = FakeDriver(guest, rng_slot, 1);
    CHECK_THAT(failure_of(ErrorCode::guest_failed, [&] { driver.submit_unlinked(0, bad.second); }),
               Contains(bad.first));
    CHECK(driver.completed(0) == 0);
  }
  CHECK(guest.peek(buffer, 16) == std::string(16, '\0'));
  CHECK(guest.interrupts.empty());
}

TEST_CASE_METHOD(Entropy, "a request cannot make the device offer itself further requests") {
  buffer = driver.queues[0].available + 2;
  CHECK_THAT(failure_of(ErrorCode::guest_failed, [&] { request(); }), Contains("available ring"));
}

TEST_CASE_METHOD(Entropy, "offering more requests than the queue holds stops the guest") {
  driver.queues[0].offered = FakeDriver::queue_size;
  CHECK_THAT(failure_of(ErrorCode::guest_failed, [&] { request(); }), Contains("offered 17"));
}

TEST_CASE_METHOD(Entropy, "a queue of impossible size or place stops the guest") {
  const auto failure_with = [&](uint64_t offset, uint32_t value) {
    driver.write(VIRTIO_MMIO_QUEUE_READY, 0);
    driver.write(offset, value);
    std::string failure = failure_of(ErrorCode::guest_failed, [&] { driver.write(VIRTIO_MMIO_QUEUE_READY, 1); });
    driver = FakeDriver(guest, rng_slot, 1);
    return failure;
  };
  for (const uint32_t size : {0, 3, 512}) CHECK_THAT(failure_with(VIRTIO_MMIO_QUEUE_NUM, size), Contains("entries"));
  CHECK_THAT(failure_with(VIRTIO_MMIO_QUEUE_DESC_LOW, 8), Contains("misaligned"));
  CHECK_THAT(failure_with(VIRTIO_MMIO_QUEUE_USED_LOW, layout::hole_start - 8), Contains("outside its memory"));
  CHECK_THAT(failure_with(VIRTIO_MMIO_QUEUE_USED_LOW, driver.queues[0].available), Contains("overlap"));
}

TEST_CASE_METHOD(Entropy, "a driver that picks an unoffered feature is refused and not served") {
  const uint32_t status = driver.read(VIRTIO_MMIO_STATUS);
  driver.write(VIRTIO_MMIO_DRIVER_FEATURES, UINT32_MAX);
  driver.write(VIRTIO_MMIO_STATUS, status);
  CHECK(driver.read(VIRTIO_MMIO_STATUS) == (status & ~VIRTIO_CONFIG_S_FEATURES_OK));
  request();
  CHECK(driver.completed(0) == 0);
}

TEST_CASE_METHOD(Entropy, "a restored queue carries on where it was, across the wrap of its indices") {
  auto state = guest.save();
  auto& queue = *state.mutable_virtio(rng_slot)->mutable_queues(0);
  queue.set_next_available(UINT16_MAX);
  queue.set_next_used(UINT16_MAX);
  FakeGuest clone(guest, state);
  CHECK(clone.save().SerializeAsString() == state.SerializeAsString());
  driver.guest = &clone;
  driver.queues[0].offered = UINT16_MAX;
  request();
  request();
  CHECK(driver.completed(0) == 1);

  queue.set_used(layout::hole_start);
  CHECK_THAT(failure_of(ErrorCode::damaged, [&] { clone.board.restore(state); }), Contains("impossible"));
  state.mutable_virtio(rng_slot)->add_queues();
  CHECK_THAT(failure_of(ErrorCode::damaged, [&] { clone.board.restore(state); }), Contains("number of queues"));
}

TEST_CASE("an offset into memory has the address that leads to it, on both sides of the hole") {
  const FakeGuest guest;
  const uint64_t offset = GENERATE(as<uint64_t>{}, 0, layout::hole_start - 1, layout::hole_start,
                                   layout::hole_start + FakeGuest::high_bytes - 1);
  CHECK((guest.memory.at(vmm::GuestMemory::address_of(offset), 1).data() == &guest.mapping.bytes()[offset]));
}

TEST_CASE("the balloon drops exactly the whole pages that are reported free") {
  constexpr uint32_t inflate = 0, reporting = 2;
  FakeGuest guest;
  FakeDriver driver(guest, balloon_slot, 3);
  const std::string used(page_bytes, 'x');
  const uint64_t pages = guest.place(used + used + used);
  driver.submit(inflate, {{pages, page_bytes, Descriptor::writable}});
  driver.submit(reporting, {{pages + page_bytes, page_bytes, Descriptor::writable}});
  CHECK(driver.completed(reporting) == 1);
  const auto report_part = [&] { driver.submit(reporting, {{pages, 100, Descriptor::writable}}); };
  CHECK_THAT(failure_of(ErrorCode::guest_failed, report_part), Contains("part of a page"));
  CHECK((guest.peek(pages, 3 * page_bytes) == used + std::string(page_bytes, '\0') + used));
}

TEST_CASE("the console keeps only its latest output, and a reset quotes a panic safely") {
  FakeGuest guest;
  print(guest, std::string(2 * vmm::Serial::log_bytes, '.') + "Kernel panic - \x1b no init\r\nmore");
  CHECK(guest.board.console().size() == vmm::Serial::log_bytes);
  CHECK(guest.board.console().ends_with("more"));
  CHECK(failure_of(ErrorCode::guest_failed, [&] { port_out(guest, layout::reset_port, 1); }) ==
        "the guest panicked: Kernel panic - \\x1b no init");
}

TEST_CASE("a clone's serial port has the registers and the pending interrupt, but not the log") {
  FakeGuest guest;
  port_out(guest, layout::serial_port + UART_IER, UART_IER_THRI);
  print(guest, "hi");
  port_out(guest, layout::serial_port + UART_LCR, UART_LCR_DLAB);
  port_out(guest, layout::serial_port + UART_DLL, 12);
  CHECK(guest.board.console() == "hi");
  CHECK(guest.interrupts == std::vector<uint32_t>{layout::serial_gsi});

  FakeGuest clone(guest, guest.save());
  CHECK(clone.board.console().empty());
  CHECK(port_in(clone, layout::serial_port + UART_DLL) == 12);
  CHECK((port_in(clone, layout::serial_port + UART_IIR) & 0xf) == UART_IIR_THRI);
  CHECK((port_in(clone, layout::serial_port + UART_IIR) & 0xf) == UART_IIR_NO_INT);
}

}  // namespace
}  // namespace forkd::test
