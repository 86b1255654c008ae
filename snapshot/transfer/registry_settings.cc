#include "snapshot/transfer/registry_settings.h"

#include <filesystem>
#include <map>
#include <set>

#include "base/toml_text.h"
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

// How much of the reference's text the prefix covers, which is zero if it does not apply.
size_t covered_length(const std::string& prefix, const Reference& reference) {
  if (prefix.starts_with("*.")) {
    const std::string name = reference.host.substr(0, reference.host.find(':'));
    return name.ends_with(prefix.substr(1)) ? name.size() : 0;
  }
  const std::string text = reference.text();
  if (!text.starts_with(prefix) || prefix.size() < reference.host.size()) return 0;
  const bool ends_at_part =
      prefix.size() == text.size() || std::string_view("/:@").find(text[prefix.size()]) != std::string_view::npos;
  return ends_at_part ? prefix.size() : 0;
}

// The [[registry]] tables of a file. Its first format has two lists of locations in their place.
toml::array registry_tables(const toml::table& file) {
  const toml::array* stated = file["registry"].as_array();
  if (stated != nullptr) return *stated;
  std::map<std::string, toml::table> by_location;
  for (const auto& [list, key] : {std::pair("insecure", "insecure"), std::pair("block", "blocked")}) {
    const auto locations = file["registries"][list]["registries"];
    for (size_t i = 0; locations[i]; ++i) by_location[locations[i].value_or("")].insert(key, true);
  }
  toml::array tables;
  for (auto& [location, table] : by_location) {
    table.insert("location", location);
    tables.push_back(std::move(table));
  }
  return tables;
}

std::string location_in(toml::node_view<const toml::node> setting) {
  std::string location = setting.value_or("");
  while (location.ends_with('/')) location.pop_back();
  return location;
}

struct RegistryEntry {
  std::string file;
  std::string prefix;
  toml::table table;
};

// The longest prefix wins, and then the later file.
RegistryEntry find_entry(const Reference& reference) {
  RegistryEntry best;
  for (const std::string& file : registries_files()) {
    const toml::array tables = registry_tables(parse_toml(read_if_readable(file).value_or(""), file));
    for (const toml::node& node : tables) {
      const toml::table* table = node.as_table();
      if (table == nullptr) continue;
      std::string prefix = location_in((*table)["prefix"]);
      if (prefix.empty()) prefix = location_in((*table)["location"]);
      if (covered_length(prefix, reference) != 0 && prefix.size() >= best.prefix.size()) best = {file, prefix, *table};
    }
  }
  return best;
}

}  // namespace

std::vector<ImageLocation> image_locations(const Reference& reference) {
  const RegistryEntry entry = find_entry(reference);
  std::vector<ImageLocation> locations;
  const auto add = [&](toml::node_view<const toml::node> place) {
    const std::string location = location_in(place["location"]);
    ImageLocation& added = locations.emplace_back(ImageLocation{reference, place["insecure"].value_or(false)});
    if (location.empty()) return;
    try {
      const std::string text = location + reference.text().substr(covered_length(entry.prefix, reference));
      // This throws if the location names no registry, where an image's reference would default to docker.io.
      parse_reference(text.substr(0, text.find('@')));
      added.reference = parse_image_reference(text);
    } catch (const Error& error) {
      fail(error.code(), entry.file, " has the location '", printable(location), "', and ", error.what());
    }
  };
  const bool by_digest = !reference.digest.empty();
  const auto mirrors = entry.table["mirror"];
  for (size_t i = 0; mirrors[i] && (by_digest || !entry.table["mirror-by-digest-only"].value_or(false)); ++i) {
    if (mirrors[i]["pull-from-mirror"].value_or(std::string()) != (by_digest ? "tag-only" : "digest-only"))
      add(mirrors[i]);
  }
  add(toml::node_view<const toml::node>(entry.table));
  return locations;
}

TlsSettings read_registry_settings(const Reference& reference) {
  const RegistryEntry entry = find_entry(reference);
  if (entry.table["blocked"].value_or(false))
    fail(ErrorCode::permission_denied, entry.file, " blocks ", reference.text());
  // `insecure` speaks of the location, which may be another host's.
  const std::string location = location_in(entry.table["location"]);
  const bool is_here = location.empty() || location == entry.prefix;
  TlsSettings tls{.verify = !(is_here && entry.table["insecure"].value_or(false))};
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
