#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "proto/build.pb.h"

// A recipe as its file gives it. docs/recipes.md describes the keys.
namespace forkd::builder {

struct Step {
  uint32_t line = 0;
  // The command includes the recipe's variables and working folder. A copy has no argv, and uses only the user.
  proto::Command command;
  std::string copy_from;  // A path on the machine that builds. It is empty if the step is a command.
  std::string copy_to;
  std::vector<std::string> allow;
  std::vector<std::string> secrets;  // The names of the secrets that the step gets.

  bool is_copy() const { return !copy_from.empty(); }
};

struct Recipe {
  std::string text;  // In UTF-8 with plain line ends, however it was saved.
  // At most one of these is set. With neither, it starts from the default image.
  std::string source;
  std::string parent;

  std::optional<uint32_t> vcpus;
  std::optional<uint64_t> memory_bytes;
  std::optional<uint64_t> disk_bytes;
  proto::CommandDefaults defaults;  // These apply on top of the source image's.
  std::vector<Step> steps;
  proto::Startup startup;
  std::optional<proto::Command> after_fork;
  std::optional<proto::SandboxDefaults> sandbox_defaults;
};

// Errors name `path` and the line. Paths in the recipe start at the folder of `path`.
Recipe parse_recipe(std::string_view bytes, const std::string& path);
Recipe read_recipe(const std::string& path);

}  // namespace forkd::builder
