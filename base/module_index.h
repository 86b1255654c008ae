#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace forkd::guest {

// The files to load for a module's name or alias, each after those that it needs, given the texts of modules.dep
// and modules.alias. Paths are as modules.dep has them. Empty if there is no such module.
std::vector<std::string> module_files_for(std::string_view request, std::string_view dependencies,
                                          std::string_view aliases);

}  // namespace forkd::guest
