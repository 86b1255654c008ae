#include "bench/scenarios/e2b_client.h"

#include "base/frame.h"

namespace forkd::bench {

E2bClient::E2bClient(const std::string& address, const HttpFields& fields) : origin_("http://" + address) {
  for (const auto& [name, value] : fields) headers_.push_back(cat(name, ": ", value));
}

HttpResponse E2bClient::send(HttpRequest request, const std::string& target) {
  request.url = origin_ + target;
  request.headers.insert(request.headers.end(), headers_.begin(), headers_.end());
  HttpResponse response = client_.send(request);
  if (response.status != http_ok) fail(ErrorCode::internal, target, " failed: ", printable(response.body));
  return response;
}

size_t E2bClient::get(const std::string& target) {
  size_t body_bytes = 0;
  send({.receive = [&](int /*status*/, std::string_view bytes) { body_bytes += bytes.size(); }}, target);
  return body_bytes;
}

void E2bClient::ping() {
  std::string envelope(1, '\0');
  append_frame(envelope, R"({"process":{"cmd":"ping"}})");
  HttpRequest request{.method = "POST"};
  request.set_body("application/connect+json", envelope);
  const std::string events = send(std::move(request), "/process.Process/Start").body;
  if (events.find("exit status 0") == std::string::npos) {
    fail(ErrorCode::guest_failed, "`ping` failed over HTTP: ", printable(events));
  }
}

}  // namespace forkd::bench
