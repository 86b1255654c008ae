#pragma once

#include "base/child.h"
#include "tests/linux/fixture.h"
#include "tests/support/temp_dir.h"

// The servers of network_mocks.py, on loopback, and guests that may reach them.
namespace forkd::test {

using Rules = std::vector<std::string>;

class Mocks {
 public:
  Mocks();
  std::string path(const std::string& name) const { return folder_ / name; }
  // What has reached the forbidden server and the proxy.
  std::string seen() const;

  uint16_t http = 0, https = 0, echo = 0, forbidden = 0, proxy = 0;

 private:
  TempDir folder_;
  Pipe input_ = make_pipe();
  std::optional<Child> process_;
};

const Mocks& mocks();

// Of a file in the repository.
std::string source_path(const std::string& name);
// Runs a program on this machine, with the shared daemon's socket. It must succeed.
std::string host_output(const std::vector<std::string>& arguments);
std::string forkctl(std::vector<std::string> arguments);

Guest guest_allowing(const Rules& rules, const std::string& snapshot = one_vcpu_golden());

// `localhost` is the one name that every host resolves to its loopback. Once the guest's own file lacks it, it goes
// the way of any other name.
constexpr const char* forget_localhost = "sed -i /localhost/d /etc/hosts";
Rules echo_rules();
bool echoes(const Guest& guest, const std::string& host = "localhost", uint16_t port = mocks().echo);

// Nobody has this address (RFC 5737). Only the mock proxy is ever asked for it, and that connects nowhere.
constexpr const char* documentation_address = "203.0.113.7";

// A daemon's flags for the mock proxy, and for web.mock.test as a name of this machine's loopback.
enum class ProxyGets : uint8_t { names, addresses };
std::vector<std::string> operator_flags(ProxyGets what = ProxyGets::names);

}  // namespace forkd::test
