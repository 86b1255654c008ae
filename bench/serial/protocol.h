#pragma once

#include <cstdint>

// How a guest is asked under another VMM. The serial port is the one channel that all have, and each byte on it is an
// exit, so an answer is a single byte. A guest also sends `succeeded` once it has booted.
namespace forkd::bench::serial {

constexpr uint16_t port = 0x3f8;
constexpr uint32_t gsi = 4;

// A request is a command's arguments, each ended by a NUL, and then this. For the probe it has no arguments.
constexpr char end_of_request = 0x04;
constexpr char padding = ' ';  // May come first.
constexpr char succeeded = 0x06;
constexpr char failed = 0x15;

}  // namespace forkd::bench::serial
