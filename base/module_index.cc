#include "base/module_index.h"

#include <fnmatch.h>

#include <algorithm>

#include "guest-init/fields.h"

namespace forkd::guest {
namespace {

// In the name of a module, hyphens and underscores are the same.
std::string canonical_module_name(std::string_view name) {
  std::string canonical(name);
  std::ranges::replace(canonical, '-', '_');
  return canonical;
}

// A line of modules.dep is "FILE: NEEDED...". It lists indirect needs too, and the last is loaded first.
void add_module_files(std::string_view name, std::string_view dependencies, std::vector<std::string>& files) {
  const std::string wanted = canonical_module_name(name);
  while (!dependencies.empty()) {
    std::string_view line = take_field(dependencies, '\n');
    const std::string_view file = take_field(line, ':');
    std::string_view file_name = file.substr(file.rfind('/') + 1);
    if (file.empty() || canonical_module_name(take_field(file_name, '.')) != wanted) continue;

    std::vector<std::string_view> chain{file};
    while (!line.empty()) {
      if (const std::string_view needed = take_field(line, ' '); !needed.empty()) chain.push_back(needed);
    }
    std::ranges::reverse(chain);
    for (const std::string_view link : chain) {
      if (std::ranges::find(files, link) == files.end()) files.emplace_back(link);
    }
    return;
  }
}

}  // namespace

std::vector<std::string> module_files_for(std::string_view request, std::string_view dependencies,
                                          std::string_view aliases) {
  std::vector<std::string> files;
  add_module_files(request, dependencies, files);
  if (!files.empty()) return files;

  // A line of modules.alias is "alias PATTERN MODULE".
  const std::string alias(request);
  while (!aliases.empty()) {
    std::string_view line = take_field(aliases, '\n');
    if (take_field(line, ' ') != "alias") continue;
    const std::string pattern(take_field(line, ' '));
    if (::fnmatch(pattern.c_str(), alias.c_str(), 0) == 0) add_module_files(line, dependencies, files);
  }
  return files;
}

}  // namespace forkd::guest
