#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <thread>

#include "base/child.h"
#include "base/fd.h"
#include "emulated-host/boot_files.h"
#include "emulated-host/job.h"
#include "emulated-host/state_folder.h"

namespace forkd::emulated {

// QEMU booting the emulated host, and for a command the thread that serves it this machine's files. QEMU is killed on
// scope exit. A command's is also killed if the constructing thread ends.
class Emulator {
 public:
  struct Hardware {
    uint64_t memory_bytes = 0;
    const StateFolder* state = nullptr;
    FileCopies daemon_files;
    bool counts_instructions = false;
    void (*serve_files)(int stream) = nullptr;  // Required for a command.
  };

  // `link` is the emulated host's end of the relay's link.
  Emulator(const Job& job, const Hardware& hardware, Fd link);
  Emulator(const Emulator&) = delete;
  Emulator& operator=(const Emulator&) = delete;

  // Readable when there is work for read_console(). Negative once QEMU has gone.
  int console_fd() const { return console_.get(); }
  void read_console();

  // Ends QEMU. Returns what it and the kernel last printed, for an error message.
  std::string stop();

 private:
  bool show_console_;
  Fd console_;
  std::string console_tail_;
  std::chrono::steady_clock::time_point next_disk_warning_;
  std::string file_server_failure_;  // Belongs to that thread until it is joined.
  std::jthread file_server_;
  std::optional<Child> qemu_;  // Goes before the thread, which ends when QEMU does.
};

}  // namespace forkd::emulated
