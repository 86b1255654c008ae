#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/client.h"
#include "tools/forkctl/doctor/findings.h"

namespace forkd::forkctl::self_test {

// Thrown by a check that cannot be made here.
struct Skip {
  std::string reason;
};

// Runs checks. Its sandboxes and snapshots are tied to the connection, so they go even if forkctl is killed.
class Session {
 public:
  Session(client::Client& client, Findings& findings) : client_(client), findings_(findings) {}

  client::Client& client() const { return client_; }

  // `run` says what it has seen to hold, or throws. Its sandboxes are removed afterwards. Returns whether it passed.
  bool check(const std::string& name, const std::function<std::string()>& run);

  // These return IDs.
  std::string own(const proto::Sandbox& sandbox);
  proto::Sandbox create(const std::string& snapshot);
  std::string fork(const std::string& snapshot) { return create(snapshot).id(); }
  std::string branch(const std::string& sandbox);
  // The snapshot has no name, and lasts until four more have been made.
  std::string commit(const std::string& sandbox);
  // Removes a sandbox now, and not at the end of its check.
  void remove(const std::string& sandbox);

  // Runs a command as root, and returns its output without the last newline. Throws unless it succeeds in time.
  std::string output(const std::string& sandbox, const std::vector<std::string>& argv);

 private:
  client::Client& client_;
  Findings& findings_;
  std::vector<std::string> sandboxes_;
};

// `what` names the values, as in "the memory after a fork".
void require_same(const std::string& seen, const std::string& expected, std::string_view what);
void require_distinct(std::vector<std::string> values, std::string_view what);

void check_with_probe(Session& session);
// `snapshot` may be empty, and then one is built. With a `reason_to_skip`, none is.
void check_with_linux(Session& session, const std::string& snapshot, const std::string& reason_to_skip);

}  // namespace forkd::forkctl::self_test
