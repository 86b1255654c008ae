// The format is that of containers-policy.json(5).
#include "snapshot/image/pull_policy.h"

#include <vector>

#include "base/error.h"
#include "snapshot/image/json_fields.h"
#include "snapshot/transfer/user_files.h"

namespace forkd::image {
namespace {

// The keys under which a policy can speak of the image, the narrowest first.
std::vector<std::string> policy_scopes(const transfer::Reference& reference) {
  std::string name = cat(reference.host, "/", reference.repository);
  std::vector<std::string> scopes;
  if (!reference.digest.empty()) scopes.push_back(cat(name, "@", reference.digest));
  if (!reference.tag.empty()) scopes.push_back(cat(name, ":", reference.tag));
  for (; name != reference.host; name.erase(name.rfind('/'))) scopes.push_back(name);
  scopes.push_back(name);
  const std::string domain = name.substr(0, name.find(':'));
  for (size_t dot = domain.find('.'); dot != std::string::npos; dot = domain.find('.', dot + 1)) {
    scopes.push_back("*" + domain.substr(dot));
  }
  scopes.emplace_back();
  return scopes;
}

std::span<const Json> requirements_for(const Json& policy, const transfer::Reference& reference) {
  const Json& by_scope = member(member(policy, "transports"), "docker");
  for (const std::string& scope : policy_scopes(reference)) {
    if (!member(by_scope, scope).is_null()) return list_member(by_scope, scope);
  }
  return list_member(policy, "default");
}

}  // namespace

void require_allowed_by_policy(const transfer::Reference& reference) {
  std::string path = transfer::in_home(".config/containers/policy.json");
  if (::access(path.c_str(), F_OK) != 0) path = "/etc/containers/policy.json";
  if (::access(path.c_str(), F_OK) != 0 && errno == ENOENT) return;

  const Json policy = parse_or_null(read_file(path));
  const std::span<const Json> requirements = requirements_for(policy, reference);
  if (requirements.empty()) fail(ErrorCode::invalid_argument, path, " is not a valid policy; mend it");
  for (const Json& requirement : requirements) {
    const std::string type = text_member(requirement, "type");
    if (type == "reject") fail(ErrorCode::permission_denied, path, " rejects ", reference.text());
    if (type == "insecureAcceptAnything") continue;
    fail(ErrorCode::permission_denied, path,
         " requires a signature, which forkd does not verify; run `skopeo copy docker://", reference.text(),
         " dir:PATH`, which does, and build from PATH");
  }
}

}  // namespace forkd::image
