#include "forkd/http/exchange.h"

#include "forkd/http/encoding.h"

namespace forkd::http {

Task<bool> Exchange::read_head() {
  // For the whole head, so that a trickle of bytes cannot hold the connection.
  const Clock::time_point deadline = Clock::now() + settings_.idle_timeout;
  bool any = !input_.empty();
  for (parser_.feed(input_); !parser_.has_head(); parser_.feed(input_)) {
    const std::optional<std::string> bytes = co_await socket_.read(deadline);
    if (!bytes && any) refuse(Status::request_timeout, "the request's head took too long to arrive");
    if (!bytes || bytes->empty()) co_return false;
    any = true;
    input_ += *bytes;
  }
  const std::string& target = request().target;
  if (!target.starts_with('/')) refuse(Status::bad_request, "the request's target must be a path");
  const size_t mark = target.find('?');
  path_ = target.substr(0, mark);
  if (mark != std::string::npos) query_ = parse_query(std::string_view(target).substr(mark + 1));
  owes_continue_ = !request().is_http_1_0 && lower_case(request().field("expect")) == "100-continue";
  // Only now, since nothing that follows a refused head can be trusted to be a request.
  keep_alive_ = request().keep_alive && !request().is_http_1_0;
  co_return true;
}

std::string Exchange::query(const std::string& name) const {
  const auto found = query_.find(name);
  return found == query_.end() ? "" : found->second;
}

Task<std::string> Exchange::read() {
  if (switched_) {
    if (!input_.empty()) co_return std::exchange(input_, {});
    std::optional<std::string> bytes = co_await socket_.read(Clock::time_point::max());
    if (!bytes) refuse(Status::request_timeout, "the connection was given up");
    co_return std::move(*bytes);
  }
  if (std::exchange(owes_continue_, false) && !begun_) {
    co_await socket_.write("HTTP/1.1 100 Continue\r\n\r\n", settings_.stall_timeout);
  }
  const Clock::time_point deadline = Clock::now() + settings_.idle_timeout;
  for (;;) {
    std::string piece = parser_.feed(input_);
    watch_for_hangup();
    if (!piece.empty() || parser_.done()) co_return piece;
    const std::optional<std::string> bytes = co_await socket_.read(deadline);
    if (!bytes) refuse(Status::request_timeout, "the request's body stopped arriving");
    if (bytes->empty()) parser_.feed_end();
    input_ += *bytes;
  }
}

Task<std::string> Exchange::read_all(size_t max_bytes) {
  std::string body;
  while (std::max(body.size(), request().content_length.value_or(0)) <= max_bytes) {
    const std::string piece = co_await read();
    if (piece.empty()) co_return body;
    body += piece;
  }
  refuse(Status::too_large, "this request's body has at most ", format_size(max_bytes));
}

void Exchange::on_abandoned(std::function<void()> callback) {
  socket_.on_hangup(nullptr);
  on_abandoned_ = std::move(callback);
  watch_for_hangup();
}

void Exchange::watch_for_hangup() {
  if (on_abandoned_ && parser_.done()) socket_.on_hangup(std::exchange(on_abandoned_, nullptr));
}

std::string Exchange::response_head(Status status, Fields fields, std::optional<uint64_t> length) {
  begun_ = true;
  const bool never_has_body = status == Status::no_content || status == Status::not_modified;
  without_body_ = never_has_body || request().method == "HEAD";
  chunked_ = !length && !without_body_ && !request().is_http_1_0;
  // What is left of an unread body could not be told from the next request.
  keep_alive_ = keep_alive_ && parser_.done();
  if (length && !never_has_body) fields.emplace_back("Content-Length", cat(*length));
  if (chunked_) fields.emplace_back("Transfer-Encoding", "chunked");
  if (!keep_alive_) fields.emplace_back("Connection", "close");
  return format_head(status_line(status), fields);
}

Task<> Exchange::respond(Status status, std::string json_body, Fields fields) {
  if (!json_body.empty()) fields.emplace_back("Content-Type", "application/json");
  std::string message = response_head(status, std::move(fields), json_body.size());
  if (!without_body_) message += json_body;
  co_await socket_.write(message, settings_.stall_timeout);
  ended_ = true;
}

Task<> Exchange::begin(Status status, Fields fields, std::optional<uint64_t> length) {
  const std::string head = response_head(status, std::move(fields), length);
  co_await socket_.write(head, settings_.stall_timeout);
}

Task<> Exchange::write(std::string_view bytes) {
  if (bytes.empty() || without_body_) co_return;
  std::string chunk;
  if (chunked_) bytes = chunk = format_chunk(bytes);
  co_await socket_.write(bytes, settings_.stall_timeout);
}

Task<> Exchange::end() {
  const std::string last = chunked_ ? format_chunk("") : "";
  co_await socket_.write(last, settings_.stall_timeout);
  if (switched_) socket_.end_output();
  ended_ = true;
}

Task<> Exchange::switch_protocols(Fields fields) {
  begun_ = switched_ = true;
  keep_alive_ = false;
  on_abandoned(nullptr);
  const std::string head = format_head(status_line(Status::switching_protocols), fields);
  co_await socket_.write(head, settings_.stall_timeout);
}

}  // namespace forkd::http
