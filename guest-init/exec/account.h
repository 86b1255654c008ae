#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

namespace forkd::guest {

struct Account {
  uid_t uid = 0;
  gid_t gid = 0;
  std::vector<gid_t> groups;  // Starts with `gid`.
  std::string home;
  std::string name;  // The number as text, if /etc/passwd has no entry.
};

// Resolves NAME or UID, with an optional :GROUP, against the texts of /etc/passwd and /etc/group. Empty means root.
// A number needs no entry, and neither does root. A user's other groups apply only if no group is named.
Account resolve_account(std::string_view user, std::string_view passwd_text, std::string_view group_text);

// The name of a user or group in the text of its file, or else the number.
std::string name_for(id_t id, std::string_view text);

// Returns `user` if it is not empty, and otherwise `preferred` if /etc/passwd has an entry for that.
std::string_view choose_user(std::string_view user, std::string_view preferred, std::string_view passwd_text);

}  // namespace forkd::guest
