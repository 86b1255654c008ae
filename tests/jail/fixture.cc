#include "tests/jail/fixture.h"

#include <catch2/catch.hpp>
#include <sstream>

#include "base/file.h"
#include "tools/builder/builder.h"

namespace forkd::test {

namespace fs = std::filesystem;

void run_script(const std::string& script) {
  const int status = Child({"sh", "-ec", script}, {.environment = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}}).wait();
  if (status != 0) fail(ErrorCode::internal, "`", script, "` ended with status ", status);
}

std::string line_of(const fs::path& file) {
  const std::string text = read_file(file);
  return text.substr(0, text.find('\n'));
}

uint64_t counter_in(const fs::path& file, const std::string& name) {
  std::istringstream words(read_file(file));
  uint64_t value = 0;
  for (std::string word; words >> word >> value;) {
    if (word == name) return value;
  }
  fail(ErrorCode::not_found, file.native(), " has no ", name);
}

fs::path cgroup_of(uint32_t pid) {
  return "/sys/fs/cgroup" + line_of(cat("/proc/", pid, "/cgroup")).substr(std::string_view("0::").size());
}

HostSetting::HostSetting(std::string file, const std::string& value) : file_(std::move(file)), before_(line_of(file_)) {
  // Some files list all choices, with the present one in brackets.
  if (const size_t open = before_.find('['); open != std::string::npos) {
    before_ = before_.substr(open + 1, before_.find(']') - open - 1);
  }
  write_file(file_, value);
}

HostSetting::~HostSetting() {
  CHECK_NOTHROW(write_file(file_, before_));
}

ProbeDaemon::ProbeDaemon() {
  if (line_of("/proc/sys/kernel/hostname") != "emulated-host") {
    fail(ErrorCode::unsupported, "these tests change their host's settings; run them with `tools/test -R jail_test`");
  }
}

void ProbeDaemon::start_with_probe(const std::vector<std::string>& flags, std::vector<std::string> wrapper) {
  start(flags, std::move(wrapper));
  client::Client client = connect();
  builder::build_probe(client, "probe", {.memory_bytes = guest_bytes});
  client.set_pool("probe", 0, 0);
}

std::vector<std::string> ProbeDaemon::configured(const std::string& toml) const {
  return {"--config", write_config(toml)};
}

std::set<std::string> ProbeDaemon::missing_features() const {
  std::set<std::string> names;
  const proto::Status status = connect().status();
  for (const proto::HostFeature& feature : status.features()) {
    CHECK(feature.available() == feature.detail().empty());
    if (!feature.available()) names.insert(feature.name());
  }
  return names;
}

uint64_t start_command(client::Client& client, const proto::Sandbox& sandbox, const std::vector<std::string>& argv) {
  proto::Request request;
  request.mutable_exec()->set_sandbox(sandbox.id());
  *request.mutable_exec()->mutable_command() = client::make_command(argv);
  return client.connection().start(std::move(request));
}

}  // namespace forkd::test
