#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/fd.h"

// Whole messages, with descriptors attached, over SOCK_SEQPACKET sockets.
namespace forkd {

// The kernel's SCM_MAX_FD.
constexpr size_t max_descriptors_per_packet = 253;

std::pair<Fd, Fd> make_packet_socket_pair();

enum class Wait : uint8_t { no, yes };
enum class Transfer : uint8_t { done, would_block, closed };

Transfer send_packet(int socket, std::string_view bytes, Wait wait, std::span<const int> descriptors = {});

struct Packet {
  Transfer outcome = Transfer::closed;
  std::string_view bytes;  // Points into the caller's buffer.
  std::vector<Fd> descriptors;
};

// Throws if the packet exceeds `buffer` or `max_descriptors`. An empty packet reads as a closed socket.
Packet receive_packet(int socket, std::span<char> buffer, Wait wait, size_t max_descriptors = 0);

}  // namespace forkd
