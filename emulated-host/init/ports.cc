#include "emulated-host/init/ports.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <sys/mount.h>
#include <unistd.h>

#include <cstring>
#include <thread>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "emulated-host/job.h"
#include "emulated-host/signal_queue.h"

namespace forkd::emulated {
namespace {

// One request at a time: with one processor, overlapping them would only add context switches. An exception here
// ends the init, and so the host, which is of no use without its files.
void forward_file_requests(Fd fuse, Fd port) {
  block_all_signals();
  std::vector<std::byte> storage(max_fuse_message_bytes);
  const std::span buffer(storage);
  for (;;) {
    const ssize_t length = retry_interrupted([&] { return ::read(fuse.get(), buffer.data(), buffer.size()); });
    write_all(port.get(), buffer.first(check(length, "read /dev/fuse")), "the files port");

    fuse_out_header reply{};
    for (size_t received = 0; received < sizeof reply || received < reply.len;) {
      const ssize_t count = ::read(port.get(), &buffer[received], buffer.size() - received);
      if (check(count, "read the files port") == 0) fail(ErrorCode::unavailable, "the file server has gone");
      received += static_cast<size_t>(count);
      std::memcpy(&reply, buffer.data(), sizeof reply);
    }
    // ENOENT means that the process that asked has been killed since.
    if (reply.unique != 0 && ::write(fuse.get(), buffer.data(), reply.len) < 0 && errno != ENOENT) {
      fail_errno(errno, "answer /dev/fuse");
    }
  }
}

}  // namespace

Fd open_port(int number) {
  // The driver learns of ports, and then of their connections, by messages that arrive after it has loaded.
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); };
  const std::string path = cat("/dev/vport0p", number);
  while (::access(path.c_str(), F_OK) != 0) pause();
  Fd port = open_file(path, O_RDWR);
  pollfd state{.fd = port.get(), .events = POLLOUT};
  // A daemon that is killed during the boot leaves its QEMU behind, and never connects.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (check(::poll(&state, 1, -1), "wait for ", path) > 0 && (state.revents & POLLHUP) != 0) {
    if (std::chrono::steady_clock::now() > deadline) fail(ErrorCode::unavailable, "nothing is connected to ", path);
    pause();
  }
  return port;
}

void mount_outer_files(const std::string& folder) {
  Fd fuse = open_file("/dev/fuse", O_RDWR);
  const std::string options = cat("fd=", fuse.get(), ",rootmode=40000,user_id=0,group_id=0,allow_other,",
                                  "default_permissions,max_read=", max_fuse_message_bytes / 2);
  check(::mount("outside", folder.c_str(), "fuse", MS_RDONLY | MS_NODEV | MS_NOATIME, options.c_str()),
        "mount the outer machine's files");
  std::thread(forward_file_requests, std::move(fuse), open_port(files_port)).detach();
}

}  // namespace forkd::emulated
