#include "base/net/own_addresses.h"

#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <memory>

#include "base/error.h"

namespace forkd::network {
namespace {

std::optional<std::vector<Address>> list_interface_addresses() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<Address> addresses;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (each->ifa_addr == nullptr) continue;
    const socklen_t size = each->ifa_addr->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
    if (::getnameinfo(each->ifa_addr, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) continue;
    if (const auto address = Address::parse(text.data())) addresses.push_back(*address);
  }
  return addresses;
}

}  // namespace

OwnAddresses::OwnAddresses()
    : announcements_(check(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_ROUTE),
                           "watch the host's addresses")) {
  const sockaddr_nl groups{.nl_family = AF_NETLINK, .nl_groups = RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
  check(::bind(announcements_.get(), reinterpret_cast<const sockaddr*>(&groups), sizeof groups),
        "watch the host's addresses");
}

bool OwnAddresses::contains(const Address& address) {
  // What an announcement says does not matter. ENOBUFS means that some were dropped.
  char ignored = 0;
  while (::recv(announcements_.get(), &ignored, sizeof ignored, 0) >= 0 || errno == ENOBUFS) stale_ = true;
  if (stale_) {
    std::optional<std::vector<Address>> listed = list_interface_addresses();
    if (!listed) return true;
    addresses_ = std::move(*listed);
    stale_ = false;
  }
  return std::ranges::find(addresses_, address) != addresses_.end();
}

Locked<OwnAddresses>& own_addresses() {
  static Locked<OwnAddresses> list;
  return list;
}

}  // namespace forkd::network
