#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string_view>

namespace forkd::proto {
class Prepare;
}  // namespace forkd::proto

// What the agent asks of the machine around it. Tests stand in for both, and so run it as an ordinary process.
namespace forkd::guest {

// All processes but the agent.
class Workload {
 public:
  virtual ~Workload() = default;

  // As fork(2), but the child belongs to the workload from its first instruction.
  virtual pid_t fork() = 0;
  // In that child, while it is still root: takes on the workload's view of the machine.
  virtual void confine() = 0;

  // Mounts volumes, and sets the boundaries that confine() applies from then on.
  virtual void prepare(const proto::Prepare& request) = 0;
  virtual void lift_boundaries() = 0;
  // If it is the last time, the volumes then take no more writes.
  virtual void flush_volumes(bool last) = 0;

  // Freezing takes a while to complete. Thawing does not.
  virtual void set_frozen(bool frozen) = 0;
  virtual bool all_frozen() = 0;
};

// All that would be the same in each clone of a snapshot, and must not be.
class ClonedState {
 public:
  virtual ~ClonedState() = default;

  virtual void reseed(std::string_view entropy) = 0;
  virtual void set_clock(uint64_t unix_time_ns) = 0;
  // Does once what each clone's replace_identity() would repeat. That holds only until the workload thaws.
  virtual void prepare_identity() = 0;
  virtual void forget_preparation() = 0;
  // Sets the host name, and draws a new machine ID and boot ID.
  virtual void replace_identity(std::string_view hostname) = 0;
};

}  // namespace forkd::guest
