#pragma once

// Defined in start.S.
extern "C" {
void wait_for_interrupt();
[[noreturn]] void crash();
}
