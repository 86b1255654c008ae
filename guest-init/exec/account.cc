#include "guest-init/exec/account.h"

#include <algorithm>
#include <climits>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/fields.h"
#include "base/number.h"

namespace forkd::guest {
namespace {

std::optional<id_t> parse_id(std::string_view text) {
  // To setresuid, the highest number means "leave as it is", which would be root.
  return parse_number<id_t>(text, 0, std::numeric_limits<id_t>::max() - 1);
}

// Both files start their lines with NAME:PASSWORD:ID.
struct Entry {
  std::string_view name;
  id_t id;
  std::string_view rest;
};

std::optional<Entry> take_entry(std::string_view& text) {
  while (!text.empty()) {
    std::string_view line = take_field(text, '\n');
    const std::string_view name = take_field(line, ':');
    take_field(line, ':');
    const auto id = parse_id(take_field(line, ':'));
    if (id && !name.empty() && !name.starts_with('#')) return Entry{name, *id, line};
  }
  return {};
}

std::optional<Entry> find_entry(std::string_view text, std::string_view name_or_id) {
  const auto id = parse_id(name_or_id);
  while (const auto entry = take_entry(text)) {
    if (id ? entry->id == *id : entry->name == name_or_id) return entry;
  }
  return {};
}

id_t id_without_entry(std::string_view name, std::string_view kind, std::string_view file) {
  if (name == "root") return 0;
  if (const auto id = parse_id(name)) return *id;
  fail(ErrorCode::invalid_argument, "the sandbox has no ", kind, " '", printable(name), "': give a name from its ",
       file, ", or a number");
}

void add_memberships(std::string_view user, std::string_view group_text, std::vector<gid_t>& groups) {
  while (const auto entry = take_entry(group_text)) {
    for (std::string_view members = entry->rest; !members.empty();) {
      if (take_field(members, ',') == user && std::ranges::count(groups, entry->id) == 0) groups.push_back(entry->id);
    }
  }
}

}  // namespace

std::string name_for(id_t id, std::string_view text) {
  const std::string number = cat(id);
  const auto entry = find_entry(text, number);
  return entry ? std::string(entry->name.substr(0, LOGIN_NAME_MAX)) : number;
}

std::string_view choose_user(std::string_view user, std::string_view preferred, std::string_view passwd_text) {
  return user.empty() && find_entry(passwd_text, preferred) ? preferred : user;
}

Account resolve_account(std::string_view user, std::string_view passwd_text, std::string_view group_text) {
  std::string_view group = user;
  user = take_field(group, ':');
  if (user.empty()) user = "0";

  Account account;
  const auto entry = find_entry(passwd_text, user);
  if (entry) {
    std::string_view rest = entry->rest;
    const auto gid = parse_id(take_field(rest, ':'));
    if (!gid) fail(ErrorCode::invalid_argument, "the sandbox's /etc/passwd gives '", printable(user), "' no group ID");
    take_field(rest, ':');
    account = {.uid = entry->id, .gid = *gid, .home = std::string(take_field(rest, ':'))};
  } else {
    account.uid = id_without_entry(user, "user", "/etc/passwd");
  }
  account.name = entry ? entry->name : user;
  if (account.home.empty()) account.home = "/";

  if (!group.empty()) {
    const auto named = find_entry(group_text, group);
    account.gid = named ? named->id : id_without_entry(group, "group", "/etc/group");
  }
  account.groups = {account.gid};
  if (entry && group.empty()) add_memberships(entry->name, group_text, account.groups);
  return account;
}

}  // namespace forkd::guest
