#include "forkd/e2b/connect_call.h"

#include <endian.h>

#include <cstring>

#include "base/base64.h"
#include "base/number.h"
#include "forkd/e2b/text.h"

namespace forkd::e2b {
namespace {

constexpr std::string_view unary_type = "application/json";
constexpr std::string_view stream_type = "application/connect+json";
constexpr size_t envelope_bytes = 5;
constexpr uint8_t end_of_stream = 2;
constexpr size_t max_large_message_bytes = 8 * mib;

// The name that Connect has for an error with this status.
std::string_view connect_code(Status status) {
  switch (status) {
    case Status::bad_request:
      return "invalid_argument";
    case Status::unauthorized:
      return "unauthenticated";
    case Status::forbidden:
      return "permission_denied";
    case Status::not_found:
      return "not_found";
    case Status::conflict:
      return "failed_precondition";
    case Status::too_large:
    case Status::too_many_requests:
    case Status::insufficient_storage:
      return "resource_exhausted";
    case Status::method_not_allowed:
    case Status::unsupported_media_type:
    case Status::not_implemented:
      return "unimplemented";
    case Status::bad_gateway:
    case Status::unavailable:
      return "unavailable";
    case Status::request_timeout:
    case Status::gateway_timeout:
      return "deadline_exceeded";
    default:
      return "internal";
  }
}

}  // namespace

ConnectCall::ConnectCall(Context& its_context) : context(its_context) {
  const std::string& path = context.exchange.path();
  method_ = path.substr(path.find('/', 1) + 1);
}

void ConnectCall::read_timeout() {
  if (const std::string text = context.exchange.request().field("connect-timeout-ms"); !text.empty()) {
    constexpr size_t max_digits = 10;
    const auto number = parse_number<uint64_t>(text);
    if (!number || text.size() > max_digits) refuse(Status::bad_request, "Connect-Timeout-Ms must have 1 to 10 digits");
    timeout_ms_ = *number;
  }
  if (timeout_ms_ != 0) deadline_ = Clock::now() + std::chrono::milliseconds(timeout_ms_);
}

Task<> ConnectCall::serve(Context& context, Service service) {
  if (context.exchange.request().method != "POST") refuse(Status::method_not_allowed, "a Connect call is a POST");
  ConnectCall call(context);
  std::optional<Failure> thrown;
  try {
    call.read_timeout();
    co_return co_await service(call);
  } catch (const std::exception& exception) {
    // There is no place for an error in a unary response that has begun.
    if (context.exchange.begun() && context.exchange.request().media_type() != stream_type) throw;
    thrown = Failure::from(exception);
  }
  const Failure failure = co_await explain(context, *thrown);
  co_await call.refuse_as(connect_code(failure.status), failure);
}

Task<> ConnectCall::reject(Context& context, Failure failure) {
  ConnectCall call(context);
  co_await call.refuse_as(connect_code(failure.status), failure);
}

Task<> ConnectCall::refuse_as(std::string_view code, Failure failure) {
  const json::object error{{"code", code}, {"message", as_utf8(failure.what())}};
  // A client that has the wrong type of content would take a stream's 200 for a success.
  if (context.exchange.request().media_type() == stream_type && failure.status != Status::unsupported_media_type) {
    const json::object outcome{{"error", error}};
    co_await send_envelope(end_of_stream, to_text(outcome));
    co_await context.exchange.end();
  } else {
    co_await context.exchange.respond(failure.status, to_text(error));
  }
}

std::string ConnectCall::user() const {
  const std::vector<std::string> words = split(context.exchange.request().field("authorization"), ' ');
  if (words.empty()) return "";
  if (words.size() != 2 || lower_case(words[0]) != "basic") {
    refuse(Status::bad_request, "Authorization must be Basic, with the name of a user in the sandbox");
  }
  const std::string pair = from_base64(words[1]);
  return as_utf8(pair.substr(0, pair.find(':')));
}

void ConnectCall::require_encoding(std::string_view media_type) const {
  const Head& head = context.exchange.request();
  if (head.media_type() != media_type) refuse(Status::unsupported_media_type, method_, " takes ", media_type);
  for (const char* name : {"content-encoding", "connect-content-encoding"}) {
    if (const std::string coding = lower_case(head.field(name)); !coding.empty() && coding != "identity") {
      refuse(Status::not_implemented, "a message cannot be compressed: the only encoding is identity");
    }
  }
}

Task<> ConnectCall::reserve_memory(uint64_t bytes, Size size) {
  large_message_permit_ = {};
  if (bytes <= max_json_bytes) co_return;
  const size_t most = size == Size::large ? max_large_message_bytes : max_json_bytes;
  if (bytes > most) refuse(Status::too_large, "a message of ", method_, " has at most ", format_size(most));
  // A message is held whole, so only a few large ones are read at once.
  large_message_permit_ = co_await context.load.large_messages.acquire();
}

Task<JsonObject> ConnectCall::request(Size size) {
  require_encoding(unary_type);
  const size_t bytes = context.exchange.request().content_length.value_or(size == Size::large ? max_large_message_bytes
                                                                                              : max_json_bytes);
  co_await reserve_memory(bytes, size);
  const std::string body = co_await context.exchange.read_all(bytes);
  co_return JsonObject::parse(body);
}

Task<> ConnectCall::reply(const json::object& message) {
  return context.exchange.respond(Status::ok, to_text(message));
}

Task<> ConnectCall::reply() {
  return context.exchange.respond(Status::ok, "{}");
}

Task<bool> ConnectCall::fill(size_t bytes) {
  while (input_.size() < bytes) {
    const std::string piece = co_await context.exchange.read();
    if (piece.empty() && input_.empty()) co_return false;
    if (piece.empty()) refuse(Status::bad_request, "the body ends inside an envelope");
    input_ += piece;
  }
  co_return true;
}

Task<std::optional<JsonObject>> ConnectCall::receive(Size size) {
  require_encoding(stream_type);
  large_message_permit_ = {};
  const bool arrived = co_await fill(envelope_bytes);
  if (!arrived) co_return std::nullopt;
  if (input_[0] != 0) refuse(Status::bad_request, "an envelope of a request must have no flags");
  uint32_t length = 0;
  std::memcpy(&length, &input_[1], sizeof length);
  length = be32toh(length);
  co_await reserve_memory(length, size);
  co_await fill(envelope_bytes + length);
  JsonObject message = JsonObject::parse(std::string_view(input_).substr(envelope_bytes, length));
  input_.erase(0, envelope_bytes + length);
  if (length > max_json_bytes) input_.shrink_to_fit();
  co_return message;
}

Task<JsonObject> ConnectCall::receive_only() {
  const std::optional<JsonObject> message = co_await receive();
  const bool more = co_await fill(1);
  if (!message || more) refuse(Status::bad_request, method_, " takes exactly one message");
  co_return *message;
}

Task<> ConnectCall::send_envelope(uint8_t flags, std::string text) {
  if (!context.exchange.begun()) {
    // The second asks a proxy in front not to hold the events back.
    const Fields fields{{"Content-Type", std::string(stream_type)}, {"X-Accel-Buffering", "no"}};
    co_await context.exchange.begin(Status::ok, fields);
  }
  std::string envelope(1, static_cast<char>(flags));
  append_frame(envelope, text);
  co_await context.exchange.write(envelope);
}

Task<> ConnectCall::send(const json::object& message) {
  return send_envelope(0, to_text(message));
}

Task<> ConnectCall::finish() {
  co_await send_envelope(end_of_stream, "{}");
  co_await context.exchange.end();
}

Task<proto::Reply> ConnectCall::await_reply(const json::object& keepalive) {
  // Below the 60 seconds after which proxies commonly drop a silent connection.
  constexpr std::chrono::seconds keepalive_interval(30);
  for (;;) {
    std::optional<proto::Reply> reply =
        co_await context.link.next_by(std::min(deadline_, Clock::now() + keepalive_interval));
    if (reply) co_return std::move(*reply);
    if (Clock::now() >= deadline_) refuse(Status::gateway_timeout, "the call's timeout has run out");
    // The SDKs expect the start event first.
    if (context.exchange.begun()) co_await send(keepalive);
  }
}

}  // namespace forkd::e2b
