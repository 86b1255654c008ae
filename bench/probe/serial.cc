#include "bench/probe/serial.h"

#include <linux/serial_reg.h>

#include "bench/probe/cpu.h"
#include "bench/serial/protocol.h"

namespace forkd::probe {
namespace {

uint8_t read_uart(uint16_t offset) {
  uint8_t value = 0;
  asm volatile("inb %w1, %0" : "=a"(value) : "d"(bench::serial::port + offset));
  return value;
}

void write_uart(uint16_t offset, uint8_t value) {
  asm volatile("outb %0, %w1" : : "a"(value), "d"(bench::serial::port + offset));
}

}  // namespace

void answer_on_serial_port() {
  write_uart(UART_MCR, UART_MCR_OUT2);
  write_uart(UART_IER, UART_IER_RDI);
  for (;;) {
    write_uart(UART_TX, bench::serial::succeeded);
    // Each byte comes with an interrupt, so the line's status is read only after one.
    do {
      wait_for_interrupt();
    } while ((read_uart(UART_LSR) & UART_LSR_DR) == 0);
    read_uart(UART_RX);
  }
}

}  // namespace forkd::probe
