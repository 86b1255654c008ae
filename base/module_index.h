#pragma once

#include <string>
#include <string_view>
#include <vector>

// Reads the lists that depmod writes. Paths are returned as the list has them, and hyphens and underscores in a
// module's name are the same.
namespace forkd {

// Appends the module's file to `files`, after the files that it needs, and skips those that are there already. `list`
// is the text of modules.dep or modules.builtin. Returns false if it has no such module.
bool add_module_files(std::string_view name, std::string_view list, std::vector<std::string>& files);

// The files to load for a module's name or alias, in order, given the texts of modules.dep and modules.alias. The
// result is empty if there is no such module.
std::vector<std::string> module_files_for(std::string_view request, std::string_view dependencies,
                                          std::string_view aliases);

// "kernel/drivers/virtio-rng.ko.xz" gives "virtio-rng".
std::string_view module_stem(std::string_view path);

}  // namespace forkd
