#include "snapshot/transfer/credentials.h"

#include <boost/url/parse.hpp>
#include <vector>

#include "base/base64.h"
#include "base/child.h"
#include "base/error.h"
#include "snapshot/image/json_fields.h"
#include "snapshot/transfer/user_files.h"

namespace forkd::transfer {
namespace {

// Docker files its own registry under this key.
constexpr std::string_view docker_hub_key = "https://index.docker.io/v1/";

std::vector<std::string> auth_files() {
  if (const auto chosen = variable("REGISTRY_AUTH_FILE")) return {*chosen};
  const auto run_time = variable("XDG_RUNTIME_DIR");
  return {run_time ? *run_time + "/containers/auth.json" : cat("/run/containers/", ::getuid(), "/auth.json"),
          variable("XDG_CONFIG_HOME").value_or(in_home(".config")) + "/containers/auth.json",
          variable("DOCKER_CONFIG").value_or(in_home(".docker")) + "/config.json"};
}

// A key is HOST[/NAMESPACE], or a URL, whose path means nothing.
std::string scope_of_key(std::string key) {
  if (const auto url = boost::urls::parse_uri(key); url && url->has_authority()) {
    key = std::string(url->encoded_host_and_port());
  }
  return key == "index.docker.io" || key == "registry-1.docker.io" ? "docker.io" : key;
}

// The member whose key covers the reference most closely, or null.
Json closest_member(const Json& by_key, const Reference& reference) {
  Json best;
  size_t best_length = 0;
  if (!by_key.is_object()) return best;
  for (const auto& entry : by_key.get_object()) {
    const std::string scope = scope_of_key(entry.key());
    if (scope.size() > best_length && cat(reference.host, "/", reference.repository, "/").starts_with(scope + "/")) {
      best = entry.value();
      best_length = scope.size();
    }
  }
  return best;
}

std::optional<Credentials> ask_helper(const std::string& helper, const Reference& reference) {
  const std::string program = "docker-credential-" + helper;
  const Fd question = make_memory_file("question"), answer = make_memory_file("answer");
  write_at(question.get(), bytes_of(reference.host == "docker.io" ? docker_hub_key : reference.host), 0, program);
  const int status =
      Child({program, "get"}, {.descriptors = {{question.get(), STDIN_FILENO}, {answer.get(), STDOUT_FILENO}}}).wait();
  const std::string text = read_file(cat("/proc/self/fd/", answer.get()));
  if (status != 0) {
    if (text.starts_with("credentials not found")) return std::nullopt;
    fail(ErrorCode::permission_denied, program, " failed with status ", status, ": ",
         printable(text.substr(0, text.find('\n'))));
  }
  const Json found = parse_or_null(text);
  const std::string user = text_member(found, "Username"), secret = text_member(found, "Secret");
  if (secret.empty()) return std::nullopt;
  if (user == "<token>") return Credentials{.identity_token = secret};
  return Credentials{.basic = to_base64(cat(user, ":", secret))};
}

std::optional<Credentials> find_in(const Json& file, const Reference& reference,
                                   const std::function<void(std::string_view)>& notify) {
  if (const Json helper = closest_member(member(file, "credHelpers"), reference); helper.is_string()) {
    return ask_helper(helper.get_string().c_str(), reference);
  }
  const Json entry = closest_member(member(file, "auths"), reference);
  Credentials stored{text_member(entry, "auth"), text_member(entry, "identitytoken")};
  if (const std::string password = text_member(entry, "password"); stored.basic.empty() && !password.empty()) {
    stored.basic = to_base64(cat(text_member(entry, "username"), ":", password));
  }
  if (!stored.basic.empty() || !stored.identity_token.empty()) return stored;
  const std::string store = text_member(file, "credsStore");
  try {
    return store.empty() ? std::nullopt : ask_helper(store, reference);
  } catch (const Error& error) {
    // It is named for all registries, and this one may need no login.
    notify(cat("going on without a login: ", error.what()));
    return std::nullopt;
  }
}

}  // namespace

std::optional<Credentials> find_credentials(const Reference& reference,
                                            const std::function<void(std::string_view)>& notify) {
  for (const std::string& path : auth_files()) {
    const std::string text = read_if_readable(path).value_or("");
    if (text.empty()) continue;
    const Json file = parse_or_null(text);
    if (!file.is_object())
      fail(ErrorCode::invalid_argument, path, " is not JSON; mend it, or remove it and log in again");
    if (auto found = find_in(file, reference, notify)) return found;
  }
  return std::nullopt;
}

}  // namespace forkd::transfer
