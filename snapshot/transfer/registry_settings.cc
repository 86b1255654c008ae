#include "snapshot/transfer/registry_settings.h"

#include <toml++/toml.h>

#include <filesystem>
#include <set>

#include "snapshot/transfer/user_files.h"

namespace forkd::transfer {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> files_ending_in(const std::string& folder, std::string_view extension) {
  std::set<fs::path> found;
  std::error_code missing;
  for (const auto& entry : fs::directory_iterator(folder, missing)) {
    if (entry.path().extension() == extension) found.insert(entry.path());
  }
  return found;
}

// A user's own file replaces the system's, along with the system's drop-ins.
std::vector<std::string> registries_files() {
  const std::string own = in_home(".config/containers/registries.conf"), system = "/etc/containers/registries.conf";
  const bool has_own = ::access(own.c_str(), F_OK) == 0;
  std::vector files{variable("CONTAINERS_REGISTRIES_CONF").value_or(has_own ? own : system)};
  for (const std::string& main_file : {system, own}) {
    if (has_own && main_file == system) continue;
    for (const fs::path& path : files_ending_in(main_file + ".d", ".conf")) files.push_back(path);
  }
  return files;
}

bool prefix_covers(const std::string& prefix, const Reference& reference) {
  if (prefix.starts_with("*.")) return reference.host.substr(0, reference.host.find(':')).ends_with(prefix.substr(1));
  return cat(reference.host, "/", reference.repository, "/").starts_with(prefix + "/");
}

struct RegistryEntry {
  std::string file;
  size_t prefix_length = 0;
  bool insecure = false;
  bool blocked = false;
};

// The longest prefix wins, and then the later file.
RegistryEntry find_entry(const Reference& reference) {
  RegistryEntry best;
  for (const std::string& file : registries_files()) {
    toml::table table;
    try {
      table = toml::parse(read_if_readable(file).value_or(""));
    } catch (const toml::parse_error& error) {
      fail(ErrorCode::invalid_argument, file, ":", error.source().begin.line, ": ", error.description());
    }
    for (size_t i = 0; table["registry"][i]; ++i) {
      const auto entry = table["registry"][i];
      const std::string location = entry["location"].value_or(""), prefix = entry["prefix"].value_or(location);
      if (!prefix_covers(prefix, reference) || prefix.size() < best.prefix_length) continue;
      // `insecure` speaks of the location, which may be another host's.
      const bool is_here = location.empty() || location == prefix;
      best = {file, prefix.size(), is_here && entry["insecure"].value_or(false), entry["blocked"].value_or(false)};
    }
  }
  return best;
}

}  // namespace

TlsSettings read_registry_settings(const Reference& reference) {
  const RegistryEntry entry = find_entry(reference);
  if (entry.blocked) fail(ErrorCode::permission_denied, entry.file, " blocks ", reference.text());
  TlsSettings tls{.verify = !entry.insecure};
  if (const auto file = variable("SSL_CERT_FILE")) tls.authorities = read_if_readable(*file).value_or("");
  for (const std::string& top :
       {in_home(".config/containers"), std::string("/etc/containers"), std::string("/etc/docker")}) {
    const std::string folder = cat(top, "/certs.d/", reference.host);
    for (const fs::path& path : files_ending_in(folder, ".crt")) tls.authorities += cat("\n", read_file(path));
    for (fs::path path : files_ending_in(folder, ".cert")) {
      if (!tls.certificate_path.empty()) break;
      tls.certificate_path = path;
      tls.key_path = path.replace_extension(".key");
    }
  }
  return tls;
}

}  // namespace forkd::transfer
