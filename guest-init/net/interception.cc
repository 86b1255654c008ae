#include "guest-init/net/interception.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <linux/bpf.h>
#include <linux/rtnetlink.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "guest-init/runtime/console.h"

namespace forkd::guest {
namespace {

constexpr uint32_t loopback_index = 1;
constexpr uint16_t dns_port = 53;
// The listener could have any port. No program is likely to want this one.
constexpr uint16_t listener_port = 1;

struct Attribute {
  Attribute(uint16_t type, uint32_t its_value) : header{sizeof(Attribute), type}, value(its_value) {}
  rtattr header;
  uint32_t value;
};

template <typename Body, size_t count>
void create_in_kernel(uint16_t type, const Body& body, const std::array<Attribute, count>& attributes,
                      const char* what) {
  const struct {
    nlmsghdr header;
    Body body;
    std::array<Attribute, count> attributes;
  } request{{sizeof request, type, NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE}, body, attributes};
  struct {
    nlmsghdr header;
    nlmsgerr result;
  } answer{};
  const Fd socket(check(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE), "open netlink"));
  check(::send(socket.get(), &request, sizeof request, 0), what);
  check(::recv(socket.get(), &answer, sizeof answer, 0), what);
  if (answer.result.error != 0) fail_errno(-answer.result.error, what);
}

// Every address that has no other route becomes local. Connections that take this route come from own_address, and
// that is how the program below knows them.
void route_all_to_loopback() {
  constexpr uint32_t last_resort = 1 << 30;
  create_in_kernel(RTM_NEWADDR, ifaddrmsg{.ifa_family = AF_INET, .ifa_prefixlen = 32, .ifa_index = loopback_index},
                   std::array{Attribute(IFA_LOCAL, htonl(own_address))}, "add an address to loopback");
  create_in_kernel(RTM_NEWROUTE,
                   rtmsg{.rtm_family = AF_INET,
                         .rtm_table = RT_TABLE_MAIN,
                         .rtm_protocol = RTPROT_BOOT,
                         .rtm_scope = RT_SCOPE_HOST,
                         .rtm_type = RTN_LOCAL},
                   std::array{Attribute(RTA_OIF, loopback_index), Attribute(RTA_PREFSRC, htonl(own_address)),
                              Attribute(RTA_PRIORITY, last_resort)},
                   "add the default route");
}

Fd bind_own_address(int type, uint16_t port) {
  Fd socket(check(::socket(AF_INET, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "create a socket"));
  const int on = 1;
  // A connection to port 80 outside must not keep a server from binding port 80 inside.
  check(::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "set SO_REUSEADDR");
  check(::setsockopt(socket.get(), IPPROTO_IP, IP_TRANSPARENT, &on, sizeof on), "set IP_TRANSPARENT");
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(own_address)}};
  check(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind port ", port);
  return socket;
}

// The kernel insists that all of the union which a command does not use is zero.
template <typename Fill>
int bpf(bpf_cmd command, const char* what, const Fill& fill) {
  bpf_attr attributes;
  std::memset(&attributes, 0, sizeof attributes);
  fill(attributes);
  return static_cast<int>(check(::syscall(SYS_bpf, command, &attributes, sizeof attributes), what));
}

Fd make_map(bpf_map_type type, uint32_t entries) {
  return Fd(bpf(BPF_MAP_CREATE, "create a BPF map", [&](bpf_attr& to) {
    to.map_type = type;
    to.key_size = sizeof(uint32_t);
    to.value_size = sizeof(uint64_t);
    to.max_entries = entries;
  }));
}

// Sets a key of a BPF map, or removes the key if no value is given.
void change_map(int map, uint32_t key, std::optional<uint64_t> value) {
  bpf(value ? BPF_MAP_UPDATE_ELEM : BPF_MAP_DELETE_ELEM, "change a BPF map", [&](bpf_attr& to) {
    to.map_fd = map;
    to.key = reinterpret_cast<uintptr_t>(&key);
    if (value) to.value = reinterpret_cast<uintptr_t>(&*value);
  });
}

// The addresses of the guest's interfaces, in a map for the program below. A container's bridge adds one.
class InterfaceAddresses {
 public:
  InterfaceAddresses() {
    const sockaddr_nl changes{.nl_family = AF_NETLINK, .nl_groups = RTMGRP_IPV4_IFADDR};
    check(::bind(notices_.get(), reinterpret_cast<const sockaddr*>(&changes), sizeof changes), "follow addresses");
    refresh();
  }

  int map() const { return map_.get(); }
  // Readable when refresh() is due.
  int notices() const { return notices_.get(); }

  void refresh() {
    // A notice says only that it is time to look.
    for (char ignored = 0; ::recv(notices_.get(), &ignored, 1, 0) >= 0 || errno == ENOBUFS;) {
    }
    ifaddrs* first = nullptr;
    check(::getifaddrs(&first), "list the addresses");
    const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
    std::set<uint32_t> present;
    for (const ifaddrs* each = first; each != nullptr && present.size() < max_addresses; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != AF_INET) continue;
      present.insert(reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr.s_addr);
    }
    for (const uint32_t address : std::exchange(known_, present)) {
      if (!present.contains(address)) change_map(map(), address, std::nullopt);
    }
    for (const uint32_t address : present) change_map(map(), address, 1);
  }

 private:
  static constexpr uint32_t max_addresses = 256;

  Fd map_ = make_map(BPF_MAP_TYPE_HASH, max_addresses);
  Fd notices_{check(::socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE), "open netlink")};
  std::set<uint32_t> known_;
};

// A BPF_PROG_TYPE_SK_LOOKUP program, which runs ahead of the kernel's search for a listener:
//
//   if (protocol != TCP || to == own_address) return;
//   from_container = to is not in 127.0.0.0/8, and neither `to` nor `from` is in addresses;
//   if (from == own_address || to is a stand-in || from_container) assign(listeners[0]);
std::vector<bpf_insn> steering_program(int listeners, int addresses) {
  enum Register : uint8_t { result, first, second, third, context = 6, listener, frame = 10 };
  constexpr int16_t to_end = INT16_MAX, to_assign = INT16_MAX - 1;
  const auto wire = [](uint32_t address) { return static_cast<int32_t>(htonl(address)); };
  const auto load = [](uint8_t to, int16_t offset) { return bpf_insn{BPF_LDX | BPF_MEM | BPF_W, to, context, offset}; };
  const auto copy = [](uint8_t to, uint8_t from) { return bpf_insn{BPF_ALU64 | BPF_MOV | BPF_X, to, from}; };
  const auto set = [](uint8_t to, int32_t value) { return bpf_insn{BPF_ALU64 | BPF_MOV | BPF_K, to, 0, 0, value}; };
  const auto call = [](bpf_func_id helper) { return bpf_insn{BPF_JMP | BPF_CALL, 0, 0, 0, helper}; };
  const bpf_insn load_to = load(second, offsetof(bpf_sk_lookup, local_ip4));
  const bpf_insn load_from = load(second, offsetof(bpf_sk_lookup, remote_ip4));
  std::vector<bpf_insn> program{
      copy(context, first),
      load(second, offsetof(bpf_sk_lookup, protocol)),
      {BPF_JMP32 | BPF_JNE, second, 0, to_end, IPPROTO_TCP},
      load(second, offsetof(bpf_sk_lookup, family)),
      {BPF_JMP32 | BPF_JNE, second, 0, to_end, AF_INET},
      load_to,
      {BPF_JMP32 | BPF_JEQ, second, 0, to_end, wire(own_address)},
      {BPF_ALU | BPF_AND, second, 0, 0, wire(stand_in_mask)},
      {BPF_JMP32 | BPF_JEQ, second, 0, to_assign, wire(stand_in_network)},
      load_from,
      {BPF_JMP32 | BPF_JEQ, second, 0, to_assign, wire(own_address)},
      load_to,
      {BPF_ALU | BPF_AND, second, 0, 0, wire(IN_CLASSA_NET)},
      {BPF_JMP32 | BPF_JEQ, second, 0, to_end, wire(INADDR_LOOPBACK & IN_CLASSA_NET)},
  };
  // The key goes from `second` onto the stack.
  const auto look_up = [&](int map, const bpf_insn& load_key, const bpf_insn& jump) {
    program.insert(program.end(), {load_key,
                                   {BPF_STX | BPF_MEM | BPF_W, frame, second, -4},
                                   copy(second, frame),
                                   {BPF_ALU64 | BPF_ADD, second, 0, 0, -4},
                                   // NOLINTNEXTLINE(misc-redundant-expression): two of these happen to be zero
                                   {BPF_LD | BPF_DW | BPF_IMM, first, BPF_PSEUDO_MAP_FD, 0, map},
                                   {},  // That instruction's upper half.
                                   call(BPF_FUNC_map_lookup_elem),
                                   jump});
  };
  look_up(addresses, load_to, {BPF_JMP | BPF_JNE, result, 0, to_end, 0});
  look_up(addresses, load_from, {BPF_JMP | BPF_JNE, result, 0, to_end, 0});

  const size_t assign = program.size();
  look_up(listeners, set(second, 0), {BPF_JMP | BPF_JEQ, result, 0, to_end, 0});
  program.insert(program.end(), {copy(listener, result), copy(first, context), copy(second, listener), set(third, 0),
                                 call(BPF_FUNC_sk_assign), copy(first, listener), call(BPF_FUNC_sk_release)});
  for (size_t index = 0; index < program.size(); ++index) {
    int16_t& offset = program[index].off;
    if (offset >= to_assign) offset = static_cast<int16_t>((offset == to_end ? program.size() : assign) - index - 1);
  }
  program.insert(program.end(), {set(result, SK_PASS), {BPF_JMP | BPF_EXIT}});
  return program;
}

// Returns the link that keeps the program attached.
Fd steer_connections_to(int listener, const InterfaceAddresses& addresses) {
  const Fd listeners = make_map(BPF_MAP_TYPE_SOCKMAP, 1);
  change_map(listeners.get(), 0, listener);
  const std::vector<bpf_insn> instructions = steering_program(listeners.get(), addresses.map());
  const Fd program(bpf(BPF_PROG_LOAD, "load a BPF sk_lookup program", [&](bpf_attr& to) {
    to.prog_type = BPF_PROG_TYPE_SK_LOOKUP;
    to.expected_attach_type = BPF_SK_LOOKUP;
    to.insns = reinterpret_cast<uintptr_t>(instructions.data());
    to.insn_cnt = instructions.size();
    to.license = reinterpret_cast<uintptr_t>("Apache-2.0");
  }));
  const Fd network = open_file("/proc/self/ns/net", O_RDONLY);
  return Fd(bpf(BPF_LINK_CREATE, "attach a BPF sk_lookup program", [&](bpf_attr& to) {
    to.link_create.prog_fd = program.get();
    to.link_create.target_fd = network.get();
    to.link_create.attach_type = BPF_SK_LOOKUP;
  }));
}

void name_the_resolver() {
  constexpr const char* path = "/etc/resolv.conf";
  // An image's may be a link that leads nowhere.
  ::unlink(path);
  write_all(open_file(path, O_WRONLY | O_CREAT | O_EXCL, 0644).get(), bytes_of("nameserver 198.18.0.1\n"), path);
}

}  // namespace

EgressSockets intercept_egress() {
  try {
    route_all_to_loopback();
    EgressSockets sockets{.connections = bind_own_address(SOCK_STREAM, listener_port),
                          .queries = bind_own_address(SOCK_DGRAM, dns_port)};
    check(::listen(sockets.connections.get(), SOMAXCONN), "listen for connections");
    const auto addresses = std::make_shared<InterfaceAddresses>();
    sockets.steering = steer_connections_to(sockets.connections.get(), *addresses);
    sockets.address_notices = duplicate(addresses->notices());
    sockets.on_address_notice = [addresses] { addresses->refresh(); };
    name_the_resolver();
    return sockets;
  } catch (const Error& error) {
    log_line(cat("this guest cannot connect to the outside: ", error.what()));
    return {};
  }
}

}  // namespace forkd::guest
