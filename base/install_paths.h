#pragma once

#include <string>
#include <string_view>

// Where forkd's programs, guest files and state are.
namespace forkd {

// A program in the same folder as the running one.
std::string sibling_program(std::string_view name);

// A file under ../share/forkd, seen from the running program.
std::string shared_file(std::string_view name);

// $FORKD_SOCKET; else /run/forkd/forkd.sock for root; else forkd.sock in $XDG_RUNTIME_DIR or the default state folder.
std::string default_socket_path();

// /var/lib/forkd for root; else forkd in $XDG_STATE_HOME or ~/.local/state.
std::string default_state_dir();

}  // namespace forkd
