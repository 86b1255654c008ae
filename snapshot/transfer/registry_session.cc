#include "snapshot/transfer/registry_session.h"

#include <algorithm>
#include <sstream>

#include "snapshot/transfer/json_fields.h"
#include "snapshot/transfer/registry_settings.h"

namespace forkd::transfer {
namespace {

TlsSettings tls_for(const Reference& reference, bool insecure) {
  TlsSettings tls = read_registry_settings(reference);
  tls.verify = tls.verify && !insecure;
  return tls;
}

std::string repository_url(std::string_view scheme, const Reference& reference) {
  const std::string host = reference.host == "docker.io" ? "registry-1.docker.io" : reference.host;
  return cat(scheme, "://", host, "/v2/", reference.repository, "/");
}

// Takes a token or a quoted string from the front.
std::string take_value(std::string_view& text) {
  std::string value;
  const bool quoted = text.starts_with('"');
  size_t at = quoted ? 1 : 0;
  for (; at < text.size() && text[at] != (quoted ? '"' : ','); ++at) {
    if (quoted && text[at] == '\\' && at + 1 < text.size()) ++at;
    value += text[at];
  }
  text.remove_prefix(std::min(at + 1, text.size()));
  return value;
}

}  // namespace

Challenge parse_challenge(std::string_view header) {
  Challenge challenge{.scheme = lower_case(std::string(header.substr(0, header.find(' '))))};
  header.remove_prefix(challenge.scheme.size());
  for (size_t equals = 0; (equals = header.find('=')) != std::string_view::npos;) {
    std::string key = lower_case(std::string(header.substr(0, equals)));
    std::erase_if(key, [](char c) { return c == ' ' || c == ','; });
    header.remove_prefix(equals + 1);
    challenge.parameters.emplace(std::move(key), take_value(header));
  }
  return challenge;
}

RegistrySession::RegistrySession(Reference reference, bool insecure)
    : RegistrySession(reference, tls_for(reference, insecure)) {}

RegistrySession::RegistrySession(Reference reference, const TlsSettings& tls)
    : reference_(std::move(reference)),
      http_(tls),
      may_fall_back_(!tls.verify || is_loopback_host(reference_.host)),
      base_url_(repository_url("https", reference_)) {}

HttpResponse RegistrySession::send_once(HttpRequest request) {
  request.url = resolve_url(base_url_, request.url);
  if (base_url_.starts_with("https:") && !request.url.starts_with("https:")) {
    fail(ErrorCode::permission_denied, reference_.host, " leads to ", origin_of(request.url),
         ", which has no TLS; a proxy in front of the registry must set X-Forwarded-Proto");
  }
  // An upload may go to a storage service, which has no business with the token.
  if (!authorization_.empty() && origin_of(request.url) == origin_of(base_url_)) {
    request.headers.push_back("Authorization: " + authorization_);
  }
  return http_.send(request);
}

HttpResponse RegistrySession::send_to_first_scheme(const HttpRequest& request) {
  using Kind = HttpFailure::Kind;
  const bool may_fall_back = std::exchange(may_fall_back_, false);
  try {
    return send_once(request);
  } catch (const HttpFailure& failure) {
    if (may_fall_back && (failure.kind() == Kind::no_tls || failure.kind() == Kind::no_connection)) {
      base_url_ = repository_url("http", reference_);
      return send_once(request);
    }
    if (failure.kind() == Kind::untrusted) {
      fail(failure.code(), failure.what(), "; put its authority's certificate in ~/.config/containers/certs.d/",
           reference_.host, "/ca.crt");
    }
    if (failure.kind() == Kind::no_tls) fail(failure.code(), failure.what(), "; if it has no TLS, add --insecure");
    throw;
  }
}

HttpResponse RegistrySession::send(HttpRequest request) {
  HttpResponse response = send_to_first_scheme(request);
  const bool asks = response.status == http_unauthorized && origin_of(response.url) == origin_of(base_url_);
  return asks && log_in(response) ? send_once(std::move(request)) : response;
}

bool RegistrySession::log_in(const HttpResponse& refusal) {
  if (!std::exchange(looked_for_credentials_, true)) credentials_ = find_credentials(reference_);
  bool takes_basic = false;
  for (auto [header, end] = refusal.headers.equal_range("www-authenticate"); header != end; ++header) {
    const Challenge challenge = parse_challenge(header->second);
    takes_basic = takes_basic || challenge.scheme == "basic";
    if (challenge.scheme != "bearer") continue;
    authorization_ = "Bearer " + fetch_token(challenge);
    return true;
  }
  if (!takes_basic || !credentials_ || credentials_->basic.empty()) return false;
  authorization_ = "Basic " + credentials_->basic;
  return true;
}

std::string RegistrySession::fetch_token(Challenge challenge) {
  HttpRequest request{.url = challenge.parameters["realm"]};
  if (!origin_of(request.url).starts_with("https:") && base_url_.starts_with("https:")) {
    fail(ErrorCode::permission_denied, reference_.host, " wants credentials sent to ", origin_of(request.url),
         ", which has no TLS");
  }
  const std::string &service = challenge.parameters["service"], &scopes = challenge.parameters["scope"];
  if (credentials_ && !credentials_->identity_token.empty()) {
    request.method = "POST";
    request.set_body(
        "application/x-www-form-urlencoded",
        cat("grant_type=refresh_token&client_id=forkctl&", url_parameter("service", service), "&",
            url_parameter("scope", scopes), "&", url_parameter("refresh_token", credentials_->identity_token)));
  } else {
    if (!service.empty()) request.url = with_parameter(request.url, "service", service);
    std::istringstream words(scopes);
    for (std::string scope; words >> scope;) request.url = with_parameter(request.url, "scope", scope);
    if (credentials_) request.headers.push_back("Authorization: Basic " + credentials_->basic);
  }
  const HttpResponse response = http_.send(request);
  if (response.status != http_ok) fail_response(response, cat("get a token for ", reference_.text()));
  const Json answer = parse_or_null(response.body);
  for (const char* key : {"token", "access_token"}) {
    if (std::string token = text_member(answer, key); !token.empty()) return token;
  }
  fail(ErrorCode::unavailable, origin_of(request.url), " gave no token for ", reference_.text());
}

void RegistrySession::fail_response(const HttpResponse& response, std::string_view action) const {
  constexpr size_t max_cause_length = 300;
  std::string causes;
  const Json body = parse_or_null(response.body);
  for (const Json& error : list_member(body, "errors")) causes += cat(": ", text_member(error, "message"));
  const std::string message = cat("cannot ", action, ": the registry answered ", response.status,
                                  printable(causes.substr(0, max_cause_length)));
  if (response.status == http_unauthorized || response.status == http_forbidden) {
    fail(ErrorCode::permission_denied, message,
         credentials_ ? "; check your account's rights, or log in again" : "; log in", " with `skopeo login ",
         reference_.host, "` or `docker login`");
  }
  fail(response.status == http_not_found ? ErrorCode::not_found : ErrorCode::unavailable, message);
}

}  // namespace forkd::transfer
