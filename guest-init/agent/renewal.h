#pragma once

#include <optional>
#include <string>

#include "base/fd.h"
#include "guest-init/runtime/machine.h"

namespace forkd::guest {

// Renews the real random generator, clock and identity. The constructor moves the identity's files to a tmpfs and opens
// all that it can, so that a renewal is a few system calls and no disk I/O.
class Renewal final : public ClonedState {
 public:
  Renewal();

  void reseed(std::string_view entropy) override;
  void set_clock(uint64_t unix_time_ns) override;
  void prepare_identity() override;
  void forget_preparation() override { own_hosts_text_.reset(); }
  void replace_identity(std::string_view hostname) override;

 private:
  Fd random_device_;
  Fd hostname_;
  Fd machine_id_;
  Fd boot_id_;
  Fd own_hosts_;
  std::optional<std::string> own_hosts_text_;
};

}  // namespace forkd::guest
