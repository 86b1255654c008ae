#include "guest-init/agent/freed_objects.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/packet_socket.h"
#include "base/units.h"
#include "guest-init/runtime/own_leftovers.h"

// The kernel zeroes each object that it hands out, so taking all the free ones of a cache at once wipes them. Having it
// wipe them as they are freed, with slub_debug=P, makes every command a fifth dearer.
namespace forkd::guest {
namespace {

// Frees the cache's empty pages, and takes the others from the CPUs that kept them for themselves. Returns how many
// objects it takes to fill those.
uint64_t gather_free_objects(std::string_view cache) {
  // The margin covers the objects that are freed meanwhile.
  constexpr uint64_t margin = 32;
  const std::string folder = cat("/sys/kernel/slab/", cache, "/");
  write_file(folder + "shrink", "1");
  const uint64_t all = std::stoull(read_file(folder + "total_objects"));
  return all - std::min<uint64_t>(all, std::stoull(read_file(folder + "objects"))) + margin;
}

void lift_limit(const Fd& socket, int option) {
  constexpr int bytes = INT_MAX / 2;
  check(::setsockopt(socket.get(), SOL_SOCKET, option, &bytes, sizeof bytes), "size a socket");
}

Fd make_udp_socket_to_itself() {
  Fd socket(check(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "create a socket"));
  sockaddr_in place{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof place;
  auto* address = reinterpret_cast<sockaddr*>(&place);
  check(::bind(socket.get(), address, length), "bind a socket");
  check(::getsockname(socket.get(), address, &length), "find a socket's port");
  check(::connect(socket.get(), address, length), "connect over loopback");
  return socket;
}

// Each packet that nobody reads holds one object of `object_bytes`.
void fill_with_packets(std::string_view cache, size_t object_bytes, const Fd& sender) {
  constexpr size_t overhead_bytes = 448;
  const std::string zeros(object_bytes - overhead_bytes, '\0');
  for (uint64_t count = gather_free_objects(cache); count > 0; --count) {
    check(::send(sender.get(), zeros.data(), zeros.size(), MSG_DONTWAIT), "fill ", cache);
  }
}

// The first name is for objects that are charged to a cgroup, as those of Unix sockets are. UDP's are not.
void wipe_buffers(std::string_view charged_cache, std::string_view other_cache, size_t object_bytes) {
  const auto [sender, receiver] = make_packet_socket_pair();
  lift_limit(sender, SO_SNDBUFFORCE);
  fill_with_packets(charged_cache, object_bytes, sender);
  const Fd udp = make_udp_socket_to_itself();
  lift_limit(udp, SO_RCVBUFFORCE);
  fill_with_packets(other_cache, object_bytes, udp);
}

// Unlike fork, vfork leaves the agent's pages writable.
[[gnu::noinline]] pid_t start_brief_child() {
  const pid_t pid = ::vfork();  // NOLINT(clang-analyzer-security.insecureAPI.vfork,bugprone-unsafe-functions)
  if (pid == 0) ::_exit(0);
  return pid;
}

// A child that has ended holds its object until it is reaped.
void wipe_tasks() {
  // Each child gets a copy of the registers, so those are wiped first.
  wipe_stack_and_registers();
  std::vector<pid_t> children(gather_free_objects("task_struct"));
  for (pid_t& child : children) child = start_brief_child();
  for (const pid_t child : children) {
    if (child > 0) ::waitpid(child, nullptr, 0);
  }
}

}  // namespace

void wipe_freed_objects() {
  wipe_buffers("kmalloc-cg-512", "skbuff_small_head", 512);
  for (const size_t size : {1, 2, 4, 8}) {
    wipe_buffers(cat("kmalloc-cg-", size, "k"), cat("kmalloc-", size, "k"), size * kib);
  }
  // Each of these is a page.
  gather_free_objects("names_cache");
  wipe_tasks();
}

}  // namespace forkd::guest
