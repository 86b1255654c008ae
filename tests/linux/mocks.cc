#include "tests/linux/mocks.h"

#include <unistd.h>

#include <catch2/catch.hpp>
#include <sstream>

#include "base/file.h"
#include "base/install_paths.h"

namespace forkd::test {
namespace {

std::string read_all(int fd) {
  std::string text(mib, '\0');
  text.resize(read_fully(fd, std::as_writable_bytes(std::span(text)), "a child's output"));
  return text;
}

}  // namespace

Mocks::Mocks() {
  Pipe output = make_pipe();
  process_.emplace(
      Rules{"python3", source_path("tests/linux/network_mocks.py"), folder_.path()},
      Child::Options{.descriptors = {{input_.read_end.get(), STDIN_FILENO}, {output.write_end.get(), STDOUT_FILENO}}});
  output.write_end.reset();
  std::istringstream ports(read_all(output.read_end.get()));
  if (!(ports >> http >> https >> echo >> forbidden >> proxy)) fail(ErrorCode::internal, "the mocks did not start");
}

std::string Mocks::seen() const {
  return read_file(path("seen"));
}

const Mocks& mocks() {
  static const Mocks started;
  return started;
}

std::string source_path(const std::string& name) {
  return cat(SOURCE_FOLDER, "/", name);
}

std::string host_output(const std::vector<std::string>& arguments) {
  Pipe output = make_pipe();
  Child child(arguments, {.descriptors = {{output.write_end.get(), STDOUT_FILENO}},
                          .environment = {"FORKD_SOCKET=" + shared_daemon().socket_path()}});
  output.write_end.reset();
  std::string text = read_all(output.read_end.get());
  INFO(text);
  REQUIRE(child.wait() == 0);
  return text;
}

std::string forkctl(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), sibling_program("forkctl"));
  return host_output(arguments);
}

Guest guest_allowing(const Rules& rules, const std::string& snapshot) {
  proto::SandboxOptions options;
  options.mutable_allow()->Add(rules.begin(), rules.end());
  return Guest(api().create(snapshot, options));
}

Rules echo_rules() {
  return {cat("localhost:", mocks().echo), cat("127.0.0.1:", mocks().echo)};
}

bool echoes(const Guest& guest, const std::string& host, uint16_t port) {
  return guest.run({"bash", "-c", cat("exec 3<>/dev/tcp/", host, "/", port, " && echo hi >&3 && head -n1 <&3")}).out ==
         "hi\n";
}

std::vector<std::string> operator_flags(ProxyGets what) {
  const Mocks& mock = mocks();
  const bool names = what == ProxyGets::names;
  replace_file(mock.path("forkd.toml"),
               cat("[network]\nlimit = ['*.mock.test', '127.0.0.1', '", documentation_address, "']\n",
                   "proxy = 'http://me:word@127.0.0.1:", mock.proxy, "'\nproxy_resolves = ", names ? "true" : "false",
                   "\n[network.hosts]\n'web.mock.test' = '127.0.0.1'\n",
                   names ? "" : cat("'far.mock.test' = '", documentation_address, "'\n")));
  return {"--config", mock.path("forkd.toml")};
}

}  // namespace forkd::test
