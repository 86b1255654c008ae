#include "base/module_index.h"

#include <fnmatch.h>

#include <algorithm>

#include "base/fields.h"

namespace forkd {
namespace {

bool same_module_name(std::string_view one, std::string_view other) {
  const auto canonical = [](char c) { return c == '-' ? '_' : c; };
  return std::ranges::equal(one, other, {}, canonical, canonical);
}

}  // namespace

std::string_view module_stem(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return take_field(path, '.');
}

// A line of modules.dep is "FILE: NEEDED...". It lists indirect needs too, and the last is loaded first.
bool add_module_files(std::string_view name, std::string_view list, std::vector<std::string>& files) {
  while (!list.empty()) {
    std::string_view line = take_field(list, '\n');
    const std::string_view file = take_field(line, ':');
    if (file.empty() || !same_module_name(module_stem(file), name)) continue;

    std::vector<std::string_view> chain{file};
    while (!line.empty()) {
      if (const std::string_view needed = take_field(line, ' '); !needed.empty()) chain.push_back(needed);
    }
    std::ranges::reverse(chain);
    for (const std::string_view link : chain) {
      if (std::ranges::find(files, link) == files.end()) files.emplace_back(link);
    }
    return true;
  }
  return false;
}

std::vector<std::string> module_files_for(std::string_view request, std::string_view dependencies,
                                          std::string_view aliases) {
  std::vector<std::string> files;
  if (add_module_files(request, dependencies, files)) return files;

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

}  // namespace forkd
