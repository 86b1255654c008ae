#pragma once

#include <map>
#include <memory>
#include <string>

#include "base/error.h"

namespace forkd::fleet {

constexpr size_t max_identities = 64;

// The sessions of one connection to a gateway, one for each credential that it has used. An earlier one stays, since
// calls and sandboxes may be tied to its links.
template <typename Session>
struct Identities {
  // Makes a session from `arguments` if the credential is new.
  template <typename... Arguments>
  void change_to(const std::string& credential, Arguments&&... arguments) {
    // Even if the change is refused, no later call may run under the old identity.
    chosen = credential;
    if (sessions.contains(credential) || sessions.size() >= max_identities) return;
    sessions.emplace(credential, std::make_shared<Session>(std::forward<Arguments>(arguments)...));
  }

  std::shared_ptr<Session> current() const {
    if (const auto found = sessions.find(chosen); found != sessions.end()) return found->second;
    fail(ErrorCode::exhausted, "a connection to a gateway has at most ", max_identities,
         " identities; open another connection");
  }

  std::map<std::string, std::shared_ptr<Session>> sessions;
  std::string chosen;
};

}  // namespace forkd::fleet
