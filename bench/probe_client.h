#pragma once

#include <string>
#include <vector>

#include "client/client.h"

// The probe guest's commands, which bench/probe/commands.h describes.
namespace forkd::bench {

template <typename... Numbers>
std::vector<std::string> probe_command(const std::string& verb, Numbers... numbers) {
  return {verb, std::to_string(numbers)...};
}

// Both return the command's output, and throw if it fails.
inline std::string output_or_throw(client::RunResult result, const std::vector<std::string>& argv) {
  if (result.status != 0) {
    fail(ErrorCode::guest_failed, "`", argv.back(), "` ended with status ", result.status, ": ", result.out,
         result.err);
  }
  return std::move(result.out);
}
inline std::string run_or_throw(client::Client& client, const std::string& sandbox,
                                const std::vector<std::string>& argv) {
  return output_or_throw(client.run(sandbox, argv), argv);
}

}  // namespace forkd::bench
