#include "snapshot/transfer/blob_locations.h"

#include <sstream>

#include "base/error.h"
#include "base/file.h"
#include "base/folders.h"

namespace forkd::transfer {
namespace {

constexpr size_t max_noted_locations = 10000;

constexpr std::string_view locations_file = "/blob-locations.v1";

// Each is DIGEST HOST/REPOSITORY, the latest first.
std::vector<std::string> read_locations() {
  std::vector<std::string> lines;
  const auto folder = user_cache_folder();
  try {
    std::istringstream text(folder ? read_file(cat(*folder, locations_file)) : "");
    for (std::string line; lines.size() < max_noted_locations && std::getline(text, line);) lines.push_back(line);
  } catch (const Error&) {
    return {};
  }
  return lines;
}

}  // namespace

void note_blob_location(const Reference& reference, const std::string& digest) {
  const std::string added = cat(digest, " ", reference.host, "/", reference.repository);
  const auto folder = user_cache_folder();
  std::string text = added + "\n";
  for (const std::string& line : read_locations()) {
    if (line == added) return;
    text += line + "\n";
  }
  try {
    if (!folder) return;
    make_folders(*folder);
    replace_file(cat(*folder, locations_file), text);
  } catch (const std::exception&) {
    // The blob may then be sent once more.
    return;
  }
}

std::vector<std::string> other_blob_locations(const Reference& reference, const std::string& digest) {
  const std::string prefix = cat(digest, " ", reference.host, "/");
  std::vector<std::string> repositories;
  for (const std::string& line : read_locations()) {
    if (!line.starts_with(prefix)) continue;
    std::string repository = line.substr(prefix.size());
    if (repository != reference.repository && is_repository(repository)) repositories.push_back(std::move(repository));
  }
  return repositories;
}

}  // namespace forkd::transfer
