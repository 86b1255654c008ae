#pragma once

#include "base/async/semaphore.h"
#include "forkd/http/exchange.h"
#include "forkd/e2b/daemon_link.h"

namespace forkd::http {

// What a tenant's requests have in common while any is under way.
struct Share {
  size_t requests = 0;
  Semaphore large_messages{2};
};

// A request whose credential the daemon has accepted.
struct Context {
  Exchange& exchange;
  Link& link;
  const Settings& settings;
  Share& share;
  std::string tenant;
  std::string sandbox;  // That the request is addressed to, unless it is for a control route.
};

// Of a JSON body. It is the most that the daemon takes in a request.
constexpr size_t max_json_bytes = 256 * kib;

// E2B's default user.
constexpr std::string_view preferred_user = "user";

// Each throws what it cannot serve. If a response has begun by then, the connection is cut.
Task<> serve_control(Context& context);
Task<> serve_file_transfer(Context& context);
Task<> proxy_to_port(Context& context, uint16_t port);

// Throws 404 unless this is a whole ID. The daemon would take a prefix too.
void require_sandbox_id(std::string_view text);
bool is_sandbox_id(std::string_view text);

// Tells a sandbox that is not running from a missing file or command, which have the same codes.
Task<Failure> explain(Context& context, Failure failure);

// As the socket API takes it: ~ is the user's home, where relative paths start.
std::string guest_path(std::string path);

}  // namespace forkd::http
