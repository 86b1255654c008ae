#pragma once

#include "base/fd.h"
#include "forkd/http/message_parser.h"

namespace forkd::bench {

// A blocking client of E2B's API, on one connection that stays open.
class HttpClient {
 public:
  // `address` is IP:PORT. Each request gets the `fields`.
  HttpClient(const std::string& address, http::Fields fields);

  // Returns the size of the response's body, which it does not keep. Throws unless the status is 200.
  size_t get(const std::string& target);
  // Runs the probe guest's `ping` in the sandbox that the fields name. Throws unless it answers.
  void ping();

 private:
  // Returns the end of the response's body, and adds the whole body's size to `body_bytes`.
  std::string exchange(std::string_view method, std::string_view target, std::string_view body, size_t& body_bytes);

  Fd socket_;
  http::Fields fields_;
};

}  // namespace forkd::bench
