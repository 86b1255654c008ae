#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "snapshot/transfer/credentials.h"
#include "snapshot/transfer/http.h"
#include "snapshot/transfer/reference.h"

namespace forkd::transfer {

// A WWW-Authenticate header. The scheme and the keys are in lower case.
struct Challenge {
  std::string scheme;
  std::map<std::string, std::string> parameters;
};
Challenge parse_challenge(std::string_view header);

// Requests to one repository, with the user's credentials.
class RegistrySession {
 public:
  // An `insecure` registry's certificate is not checked. It, and one on loopback, may also speak plain HTTP.
  RegistrySession(Reference reference, bool insecure);

  const Reference& reference() const { return reference_; }
  // `request.url` is absolute, or relative to the repository. Logs in when the registry asks, as it does whenever a
  // token has expired or lacks a right.
  HttpResponse send(HttpRequest request);
  // Throws what the registry said, and what to do about it. `action` is as in "push X".
  [[noreturn]] void fail_response(const HttpResponse& response, std::string_view action) const;

 private:
  RegistrySession(Reference reference, const TlsSettings& tls);

  HttpResponse send_once(HttpRequest request);
  HttpResponse send_to_first_scheme(const HttpRequest& request);
  // False if the user has nothing to answer with.
  bool log_in(const HttpResponse& refusal);
  std::string fetch_token(Challenge challenge);

  Reference reference_;
  HttpClient http_;
  bool may_fall_back_;  // To plain HTTP, until the registry has answered.
  std::string base_url_;
  bool looked_for_credentials_ = false;
  std::optional<Credentials> credentials_;
  std::string authorization_;
};

}  // namespace forkd::transfer
