#include <linux/virtio_blk.h>
#include <linux/virtio_mmio.h>
#include <unistd.h>

#include <catch2/catch.hpp>

#include "base/file.h"
#include "tests/vmm/fake_guest.h"
#include "vmm/struct_bytes.h"

namespace forkd::test {
namespace {

constexpr uint64_t volume_bytes = 4 * page_bytes;

struct SpareDisk {
  SpareDisk() { check(::ftruncate(file.get(), page_bytes + volume_bytes), "size the volume"); }

  void attach(FakeGuest& to, bool read_only) const {
    proto::VolumeDisk place;
    place.set_offset(page_bytes);
    place.set_read_only(read_only);
    to.board.attach_volume(0, vmm::VolumeDisk(duplicate(file.get()), place), volume_bytes);
  }
  // The status, or '?' if the request was not served.
  int request(uint32_t type, uint64_t offset = 0) {
    FakeGuest& on = *driver.guest;
    on.poke(header, vmm::struct_bytes(virtio_blk_outhdr{.type = type, .sector = offset / 512}));
    on.poke(status, "?");
    std::vector<Descriptor> chain{{header, sizeof(virtio_blk_outhdr)}, {status, 1, Descriptor::writable}};
    if (type == VIRTIO_BLK_T_OUT) chain.insert(chain.begin() + 1, {data, page_bytes});
    driver.submit(0, chain);
    on.board.serve_disk();
    return on.peek(status, 1)[0];
  }
  size_t first_written() const { return read_file(cat("/proc/self/fd/", file.get())).find('x'); }

  Fd file = make_memory_file("volume");
  FakeGuest guest;
  FakeDriver driver{guest, vmm::layout::first_spare_slot, 1};
  uint64_t header = guest.place(""), status = guest.place(""), data = guest.place(std::string(page_bytes, 'x'));
};

TEST_CASE_METHOD(SpareDisk, "a spare disk has no blocks until it announces a volume's size") {
  CHECK(driver.read(VIRTIO_MMIO_CONFIG) == 0);
  CHECK(request(VIRTIO_BLK_T_OUT) == VIRTIO_BLK_S_IOERR);
  const uint32_t generation = driver.read(VIRTIO_MMIO_CONFIG_GENERATION);
  guest.interrupts.clear();
  attach(guest, false);
  CHECK(guest.interrupts == std::vector{vmm::layout::virtio_first_gsi + vmm::layout::first_spare_slot});
  CHECK((driver.read(VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_CONFIG) != 0);
  CHECK(driver.read(VIRTIO_MMIO_CONFIG_GENERATION) != generation);
  CHECK(driver.read(VIRTIO_MMIO_CONFIG) == volume_bytes / 512);

  CHECK(request(VIRTIO_BLK_T_OUT, volume_bytes) == VIRTIO_BLK_S_IOERR);
  CHECK(request(VIRTIO_BLK_T_OUT) == VIRTIO_BLK_S_OK);
  CHECK(request(VIRTIO_BLK_T_FLUSH) == VIRTIO_BLK_S_OK);
  CHECK(first_written() == page_bytes);
}

TEST_CASE_METHOD(SpareDisk, "a read-only volume takes no write, and cannot be replaced") {
  attach(guest, true);
  attach(guest, false);
  CHECK(request(VIRTIO_BLK_T_OUT) == VIRTIO_BLK_S_IOERR);
  CHECK(first_written() == std::string::npos);
}

TEST_CASE_METHOD(SpareDisk, "a restored guest's requests wait for its volume") {
  attach(guest, false);
  FakeGuest clone(guest, guest.save());
  driver.guest = &clone;
  CHECK(driver.read(VIRTIO_MMIO_CONFIG) == volume_bytes / 512);
  CHECK(request(VIRTIO_BLK_T_OUT) == '?');
  attach(clone, false);
  clone.board.serve_disk();
  CHECK(clone.peek(status, 1)[0] == VIRTIO_BLK_S_OK);
  CHECK(first_written() == page_bytes);
}

}  // namespace
}  // namespace forkd::test
