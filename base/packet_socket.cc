#include "base/packet_socket.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"

namespace forkd {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(max_descriptors_per_packet * sizeof(int))> bytes;
};

int flags_for(Wait wait) {
  return wait == Wait::yes ? 0 : MSG_DONTWAIT;
}

Transfer outcome_of(ssize_t result, std::string_view operation) {
  if (result < 0 && errno == EAGAIN) return Transfer::would_block;
  if (result == 0 || (result < 0 && (errno == EPIPE || errno == ECONNRESET))) return Transfer::closed;
  check(result, operation);
  return Transfer::done;
}

}  // namespace

std::pair<Fd, Fd> make_packet_socket_pair() {
  std::array<int, 2> ends{};
  check(::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()), "create a socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

Transfer send_packet(int socket, std::string_view bytes, Wait wait, std::span<const int> descriptors) {
  if (descriptors.size() > max_descriptors_per_packet) {
    fail(ErrorCode::exhausted, "cannot send ", descriptors.size(), " descriptors in one message");
  }
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control{};
  if (!descriptors.empty()) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(descriptors.size_bytes());
    std::memcpy(CMSG_DATA(rights), descriptors.data(), descriptors.size_bytes());
  }
  return outcome_of(retry_interrupted([&] { return ::sendmsg(socket, &header, flags_for(wait) | MSG_NOSIGNAL); }),
                    "send a message");
}

Packet receive_packet(int socket, std::span<char> buffer, Wait wait, size_t max_descriptors) {
  iovec data{buffer.data(), buffer.size()};
  msghdr header{.msg_iov = &data, .msg_iovlen = 1};
  ControlBuffer control{};
  if (max_descriptors > 0) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = CMSG_LEN(std::min(max_descriptors, max_descriptors_per_packet) * sizeof(int));
  }
  const auto receive = [&] { return ::recvmsg(socket, &header, flags_for(wait) | MSG_CMSG_CLOEXEC); };
  ssize_t size = retry_interrupted(receive);
  // A peer that closed with unread input is reported once, ahead of what it had sent, which is still worth reading.
  if (size < 0 && errno == ECONNRESET) size = retry_interrupted(receive);

  Packet packet{.outcome = outcome_of(size, "receive a message")};
  if (size < 0) return packet;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    for (size_t at = 0; at < rights->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      packet.descriptors.emplace_back(fd);
    }
  }
  if ((header.msg_flags & MSG_TRUNC) != 0) {
    fail(ErrorCode::invalid_argument, "received a message of more than ", buffer.size(), " bytes");
  }
  if ((header.msg_flags & MSG_CTRUNC) != 0) {
    fail(ErrorCode::exhausted, "cannot receive a message's descriptors: too many are open or attached");
  }
  packet.bytes = {buffer.data(), static_cast<size_t>(size)};
  return packet;
}

}  // namespace forkd
