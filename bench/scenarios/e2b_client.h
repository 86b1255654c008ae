#pragma once

#include "base/net/http_client.h"

namespace forkd::bench {

using HttpFields = std::vector<std::pair<std::string, std::string>>;

// A blocking client of E2B's API, on one connection that stays open.
class E2bClient {
 public:
  // `address` is IP:PORT. Each request gets the `fields`.
  E2bClient(const std::string& address, const HttpFields& fields);

  // Returns the size of the response's body, which it does not keep. Throws unless the status is 200.
  size_t get(const std::string& target);
  // Runs the probe guest's `ping` in the sandbox that the fields name. Throws unless it answers.
  void ping();

 private:
  HttpResponse send(HttpRequest request, const std::string& target);

  HttpClient client_{{.direct = true}};
  std::string origin_;
  std::vector<std::string> headers_;
};

}  // namespace forkd::bench
