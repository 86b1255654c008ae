#pragma once

namespace forkd::daemon {

// For a unit with Type=notify, as sd_notify(3) describes. Does nothing unless $NOTIFY_SOCKET is set.
void tell_systemd_ready();

}  // namespace forkd::daemon
