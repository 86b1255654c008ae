#pragma once

#include "bench/probe/wire.h"

// A virtio vsock driver for the agent's one connection.
namespace forkd::probe {

// Where forkd has it.
bool has_vsock_device();
void connect_to_host();
// Halts until a message has come. One that is too long for the probe is cut short.
Bytes receive_message();
void send_message(Bytes message);
// For a message that gets no answer: tells the host that it was read.
void acknowledge_message();

}  // namespace forkd::probe
