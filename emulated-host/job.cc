#include "emulated-host/job.h"

#include "base/error.h"

namespace forkd::emulated {
namespace {

// Each field is a tag, a text and a NUL, which no argument, variable or path can hold.
enum class JobTag : char { argument = 'a', variable = 'v', working_folder = 'w', daemon = 'd' };

}  // namespace

std::string encode_job(const Job& job) {
  std::string bytes;
  const auto add = [&](JobTag tag, std::string_view text) {
    bytes.append(1, static_cast<char>(tag)).append(text).append(1, '\0');
  };
  for (const auto& argument : job.arguments) add(JobTag::argument, argument);
  for (const auto& variable : job.environment) add(JobTag::variable, variable);
  add(JobTag::working_folder, job.working_folder);
  if (job.is_daemon) add(JobTag::daemon, "");
  return bytes;
}

Job decode_job(std::string_view bytes) {
  Job job;
  while (!bytes.empty()) {
    const size_t end = bytes.find('\0', 1);
    if (end == std::string_view::npos) fail(ErrorCode::damaged, "the emulated host's job is cut short");
    const std::string_view text = bytes.substr(1, end - 1);
    switch (static_cast<JobTag>(bytes[0])) {
      case JobTag::argument:
        job.arguments.emplace_back(text);
        break;
      case JobTag::variable:
        job.environment.emplace_back(text);
        break;
      case JobTag::working_folder:
        job.working_folder = text;
        break;
      case JobTag::daemon:
        job.is_daemon = true;
        break;
      default:
        fail(ErrorCode::damaged, "the emulated host's job has an unknown field; run tools/build");
    }
    bytes.remove_prefix(end + 1);
  }
  return job;
}

}  // namespace forkd::emulated
