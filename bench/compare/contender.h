#pragma once

#include <sys/types.h>

#include <memory>
#include <string>

#include "bench/guest_files.h"

// The ways to start a clone that `forkd-bench compare` puts side by side.
namespace forkd::bench {

// What is done before the clock starts.
enum class HeadStart : uint8_t {
  none,
  process,  // The VMM runs, and waits for a snapshot.
  restore,  // It has restored the snapshot, and waits to resume it.
};

// Ends with this object.
class Clone {
 public:
  virtual ~Clone() = default;
  // Both return once the command has ended, or without one, once the guest has answered. They throw if it fails.
  virtual void start(const Argv& first_command) = 0;
  virtual void run(const Argv& argv) = 0;
  // Of its VMM, once it has started.
  virtual pid_t pid() const = 0;
};

// Boots the guest, warms it up and takes a snapshot.
class Contender {
 public:
  virtual ~Contender() = default;
  virtual std::string version() const = 0;
  virtual std::unique_ptr<Clone> prepare(HeadStart head_start) = 0;
};

// Takes the head starts `process`, which is a fork, and `restore`, which is a claim.
std::unique_ptr<Contender> make_forkd(const GuestFiles& guest);
// Takes no head start, and has no devices for Linux.
std::unique_ptr<Contender> make_bare_recipe(const GuestFiles& guest);
std::unique_ptr<Contender> make_qemu(const GuestFiles& guest);
std::unique_ptr<Contender> make_firecracker(const GuestFiles& guest, const std::string& program);

}  // namespace forkd::bench
