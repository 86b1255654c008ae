#include "vmm/devices/serial.h"

#include <linux/serial_reg.h>

#include <algorithm>

namespace forkd::vmm {

bool Serial::divisor_selected() const {
  return (state_.line_control() & UART_LCR_DLAB) != 0;
}

uint8_t Serial::read(uint16_t offset) {
  switch (offset) {
    case UART_RX:
      return divisor_selected() ? state_.divisor() : 0;
    case UART_IER:
      return divisor_selected() ? state_.divisor() >> 8 : state_.interrupt_enable();
    case UART_IIR: {
      constexpr uint8_t fifos_enabled = 0xc0;
      const bool pending = state_.transmit_interrupt_pending();
      state_.set_transmit_interrupt_pending(false);
      return fifos_enabled | (pending ? UART_IIR_THRI : UART_IIR_NO_INT);
    }
    case UART_LCR:
      return state_.line_control();
    case UART_MCR:
      return state_.modem_control();
    case UART_LSR:
      return UART_LSR_THRE | UART_LSR_TEMT;
    case UART_MSR:
      // In loopback the lines echo RTS and OUT2, which is how Linux tells that there is a UART.
      return UART_MSR_DCD | UART_MSR_CTS | ((state_.modem_control() & UART_MCR_LOOP) != 0 ? 0 : UART_MSR_DSR);
    default:
      return state_.scratch();
  }
}

void Serial::write(uint16_t offset, uint8_t value) {
  if (divisor_selected() && offset == UART_DLL) {
    state_.set_divisor((state_.divisor() & 0xff00) | value);
  } else if (divisor_selected() && offset == UART_DLM) {
    state_.set_divisor((state_.divisor() & 0xff) | value << 8);
  } else if (offset == UART_TX) {
    if (log_.size() == 2 * log_bytes) log_.erase(0, log_bytes);
    if ((state_.modem_control() & UART_MCR_LOOP) == 0) log_ += static_cast<char>(value);
    announce_room();
  } else if (offset == UART_IER) {
    state_.set_interrupt_enable(value & (UART_IER_RDI | UART_IER_THRI | UART_IER_RLSI | UART_IER_MSI));
    state_.set_transmit_interrupt_pending(false);
    announce_room();
  } else if (offset == UART_LCR) {
    state_.set_line_control(value);
  } else if (offset == UART_MCR) {
    state_.set_modem_control(value);
  } else if (offset == UART_SCR) {
    state_.set_scratch(value);
  }
}

void Serial::announce_room() {
  if ((state_.interrupt_enable() & UART_IER_THRI) == 0 || state_.transmit_interrupt_pending()) return;
  state_.set_transmit_interrupt_pending(true);
  interrupt_();
}

std::string Serial::log() const {
  return log_.substr(log_.size() - std::min(log_.size(), log_bytes));
}

}  // namespace forkd::vmm
