#include "tests/snapshot/clone.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "base/file.h"
#include "base/packet_socket.h"
#include "proto/wire_limits.h"

namespace forkd::test {
namespace {

// Only so that a bug ends the test.
constexpr std::chrono::seconds patience(60);

constexpr uint64_t pagemap_present = uint64_t{1} << 63;
constexpr uint64_t pagemap_file = uint64_t{1} << 61;
constexpr uint64_t pagemap_exclusive = uint64_t{1} << 56;

std::byte* address_of(uint32_t page) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address is part of the protocol.
  return reinterpret_cast<std::byte*>(guest_memory_host_address + (page * page_bytes));
}

void map_pages(uint32_t first, uint32_t count, int file) {
  // ThreadSanitizer reserves this address for the shadow of memory that nothing uses, and its mmap would refuse it.
  check(::syscall(SYS_mmap, address_of(first), count * page_bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_FIXED | (file < 0 ? MAP_ANONYMOUS : 0), file, file < 0 ? 0 : first * page_bytes),
        "map a region");
}

void register_pages(int userfaultfd, uint32_t first, uint32_t count, uint64_t mode) {
  uffdio_register request{.range = {reinterpret_cast<uint64_t>(address_of(first)), count * page_bytes}, .mode = mode};
  check(::ioctl(userfaultfd, UFFDIO_REGISTER, &request), "register a region");
}

Fd make_userfaultfd() {
  // Faults from user mode need no privilege.
  Fd fd(static_cast<int>(
      check(::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY), "create a userfaultfd")));
  uffdio_api api{.api = UFFD_API, .features = UFFD_FEATURE_MISSING_SHMEM | UFFD_FEATURE_MINOR_SHMEM};
  check(::ioctl(fd.get(), UFFDIO_API, &api), "set up a userfaultfd");
  return fd;
}

}  // namespace

void Clone::obey(int socket, const snapshot::MemoryImage& image, uint32_t pages) {
  const Fd userfaultfd = make_userfaultfd();
  const auto regions = image.regions();
  for (const auto& region : regions) {
    map_pages(region.pages().first(), region.pages().count(), region.has_file() ? image.files()[region.file()] : -1);
  }
  send_packet(socket, "ready", Wait::yes, std::array{userfaultfd.get()});

  Request request{};
  while (::read(socket, &request, sizeof request) == sizeof request) {
    const std::span range(address_of(request.first), request.count * page_bytes);
    uint64_t answer = 0;
    switch (request.action) {
      case Action::register_regions:
        for (const auto& region : regions) {
          if (!region.has_file()) continue;
          register_pages(userfaultfd.get(), region.pages().first(), region.pages().count(),
                         UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR);
        }
        break;
      case Action::register_beyond:
        map_pages(pages, 1, -1);
        register_pages(userfaultfd.get(), pages, 1, UFFDIO_REGISTER_MODE_MISSING);
        break;
      case Action::hash:
        answer = snapshot::hash_chunk(range);
        break;
      case Action::scribble:
        std::memset(range.data(), 0x5a, range.size());
        break;
      case Action::discard:
        check(::madvise(range.data(), range.size(), MADV_DONTNEED), "discard pages");
        break;
    }
    write_all(socket, std::as_bytes(std::span(&answer, 1)), "an answer");
  }
}

Clone::Clone(snapshot::PageServer& server, const std::shared_ptr<const snapshot::MemoryImage>& image, Start start)
    : pages_(image->snapshot()->index(Space::memory).pages) {
  auto [ours, theirs] = make_packet_socket_pair();
  pid_ = check(::fork(), "fork");
  if (pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      obey(theirs.get(), *image, pages_);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "clone: %s\n", error.what());
    }
    ::_exit(1);
  }
  theirs.reset();
  socket_ = std::move(ours);
  std::array<char, 16> buffer{};
  Packet ready = receive_packet(socket_.get(), buffer, Wait::yes, 1);
  if (ready.descriptors.empty()) fail(ErrorCode::internal, "the clone did not start");
  userfaultfd_ = duplicate(ready.descriptors[0].get());
  watch_ =
      server.watch(image, std::move(ready.descriptors[0]), [this](const Error& error) { failure_.set_value(error); });
  if (start == Start::registered) register_regions();
}

Clone::~Clone() {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

void Clone::send(Action action, uint32_t first, uint32_t count) {
  const Request request{action, first, count};
  write_all(socket_.get(), std::as_bytes(std::span(&request, 1)), "a request");
}

uint64_t Clone::receive() {
  uint64_t answer = 0;
  pollfd readable{.fd = socket_.get(), .events = POLLIN};
  constexpr int patience_ms = std::chrono::milliseconds(patience).count();
  if (retry_interrupted([&] { return ::poll(&readable, 1, patience_ms); }) != 1 ||
      ::read(socket_.get(), &answer, sizeof answer) != sizeof answer) {
    fail(ErrorCode::internal, "the clone did not answer");
  }
  return answer;
}

void Clone::call(Action action, uint32_t first, uint32_t count) {
  send(action, first, count);
  receive();
}

bool Clone::sees(const Seeds& expected, uint32_t first, uint32_t count) {
  begin_reading(first, count);
  return has_read(expected, first, count);
}

bool Clone::has_read(const Seeds& expected, uint32_t first, uint32_t count) {
  return receive() == snapshot::hash_chunk(pages_of(expected, first, count));
}

bool Clone::waits_for_a_page() const {
  // The total counts the faults that a server has read and not answered too.
  return read_file(cat("/proc/self/fdinfo/", userfaultfd_.get())).find("total:\t1\n") != std::string::npos;
}

uint32_t Clone::count_pages(uint32_t first, uint32_t count, uint64_t mask, uint64_t wanted) const {
  std::vector<uint64_t> entries(count);
  read_at(open_file(cat("/proc/", pid_, "/pagemap"), O_RDONLY).get(), std::as_writable_bytes(std::span(entries)),
          ((guest_memory_host_address / page_bytes) + first) * sizeof(uint64_t), "pagemap");
  return std::ranges::count_if(entries, [&](uint64_t entry) { return (entry & mask) == wanted; });
}

uint32_t Clone::mapped_pages(uint32_t first, uint32_t count) const {
  return count_pages(first, count, pagemap_present, pagemap_present);
}

uint32_t Clone::private_pages(uint32_t first, uint32_t count) const {
  return count_pages(first, count, pagemap_present | pagemap_file | pagemap_exclusive,
                     pagemap_present | pagemap_exclusive);
}

bool Clone::is_registered() const {
  // The flag of a mapping whose missing faults go to a userfaultfd.
  return read_file(cat("/proc/", pid_, "/smaps")).find(" um ") != std::string::npos;
}

Error Clone::failure() {
  auto reported = failure_.get_future();
  if (reported.wait_for(patience) != std::future_status::ready) fail(ErrorCode::internal, "the clone did not fail");
  return reported.get();
}

}  // namespace forkd::test
