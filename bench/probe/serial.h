#pragma once

namespace forkd::probe {

// Under another VMM, the probe answers each byte on the serial port, as bench/serial/protocol.h has it.
[[noreturn]] void answer_on_serial_port();

}  // namespace forkd::probe
