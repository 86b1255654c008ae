#include "forkd/http/message_parser.h"

#include <array>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <charconv>
#include <utility>

#include "forkd/http/encoding.h"

namespace forkd::http {

namespace beast = boost::beast;

class MessageParser::Engine {
 public:
  virtual ~Engine() = default;
  virtual size_t parse(std::string_view input, beast::error_code& error) = 0;
  virtual void parse_end(beast::error_code& error) = 0;
  virtual bool done() const = 0;

  Head head;
  bool has_head = false;
  std::string body;
};

namespace {

template <bool is_request>
class BeastEngine final : public MessageParser::Engine, beast::http::basic_parser<is_request> {
 public:
  explicit BeastEngine(bool without_body) {
    this->header_limit(max_head_bytes);
    this->body_limit(UINT64_MAX);
    this->skip(without_body);
  }

  size_t parse(std::string_view input, beast::error_code& error) override {
    // Beast 1.81 asserts that it is not asked twice about less than the shortest last chunk.
    constexpr size_t last_chunk_bytes = std::string_view("0\r\n\r\n").size();
    if (inside_chunk_head_ && input.size() < last_chunk_bytes) {
      error = beast::http::error::need_more;
      return 0;
    }
    const size_t taken = this->put(boost::asio::const_buffer(input.data(), input.size()), error);
    inside_chunk_head_ = has_head && error == beast::http::error::need_more;
    return taken;
  }
  void parse_end(beast::error_code& error) override {
    if (this->got_some()) return this->put_eof(error);
    error = beast::http::error::end_of_stream;
  }
  bool done() const override { return this->is_done(); }

 private:
  using Text = beast::string_view;
  using Code = beast::error_code;
  static constexpr int http_1_0 = 10;

  void on_request_impl(beast::http::verb /*verb*/, Text method, Text target, int version, Code& /*error*/) override {
    head.method = method;
    head.target = target;
    head.is_http_1_0 = version == http_1_0;
  }
  void on_response_impl(int status, Text /*reason*/, int /*version*/, Code& /*error*/) override {
    head.status = static_cast<Status>(status);
  }
  void on_field_impl(beast::http::field /*known*/, Text name, Text value, Code& error) override {
    // Trailers are dropped.
    if (has_head) return;
    if (head.fields.size() == max_fields) error = beast::http::error::header_limit;
    head.fields.emplace_back(name, value);
  }
  void on_header_impl(Code& /*error*/) override {
    has_head = true;
    head.chunked = this->chunked();
    head.keep_alive = this->keep_alive();
    head.upgrade = this->upgrade();
    if (const auto length = this->content_length()) head.content_length = *length;
  }
  void on_body_init_impl(const boost::optional<uint64_t>& /*length*/, Code& /*error*/) override {}
  size_t on_body_impl(Text bytes, Code& /*error*/) override {
    body += bytes;
    return bytes.size();
  }
  void on_chunk_header_impl(uint64_t /*size*/, Text /*extensions*/, Code& /*error*/) override {}
  size_t on_chunk_body_impl(uint64_t /*remaining*/, Text bytes, Code& error) override {
    return on_body_impl(bytes, error);
  }
  void on_finish_impl(Code& /*error*/) override {}

  bool inside_chunk_head_ = false;
};

[[noreturn]] void refuse_large_head() {
  refuse(Status::head_too_large, "a message's head has at most ", format_size(max_head_bytes), " and ", max_fields,
         " fields");
}

// Beast passes over a coding that it does not know, where a proxy in front might not.
void check_framing(const Head& head) {
  for (const auto& [name, value] : head.fields) {
    if (lower_case(name) == "transfer-encoding" && (lower_case(value) != "chunked" || head.content_length)) {
      refuse(Status::bad_request, "the only Transfer-Encoding is chunked, and without a Content-Length");
    }
  }
}

}  // namespace

std::string Head::field(std::string_view name) const {
  for (const auto& [its_name, value] : fields) {
    if (beast::iequals(its_name, name)) return value;
  }
  return "";
}

std::string Head::media_type() const {
  const std::vector<std::string> parts = split(field("content-type"), ';');
  return parts.empty() ? "" : lower_case(parts.front());
}

MessageParser::MessageParser(Kind kind) {
  if (kind == Kind::request) {
    engine_ = std::make_unique<BeastEngine<true>>(false);
  } else {
    engine_ = std::make_unique<BeastEngine<false>>(kind == Kind::response_to_head);
  }
}

MessageParser::~MessageParser() = default;

std::string MessageParser::feed(std::string& input) {
  const bool had_head = has_head();
  std::string_view rest = input;
  while (!rest.empty() && !done() && has_head() == had_head) {
    beast::error_code error;
    rest.remove_prefix(engine_->parse(rest, error));
    if (error == beast::http::error::header_limit) refuse_large_head();
    if (error == beast::http::error::need_more) {
      // Beast has no limit of its own for a chunk's extensions or for trailers.
      if (rest.size() > max_head_bytes) refuse_large_head();
      break;
    }
    if (error) refuse(Status::bad_request, "the message is not well-formed HTTP/1.1: ", error.message());
  }
  // Beast applies its limit anew to each piece that it is given.
  if (!had_head && (head_bytes_ += input.size() - rest.size()) > max_head_bytes) refuse_large_head();
  input.erase(0, input.size() - rest.size());
  if (has_head() && !had_head) check_framing(head());
  return std::exchange(engine_->body, {});
}

void MessageParser::feed_end() {
  beast::error_code error;
  engine_->parse_end(error);
  if (error || !has_head()) refuse(Status::bad_request, "the connection ended before the message did");
}

bool MessageParser::has_head() const {
  return engine_->has_head;
}

bool MessageParser::done() const {
  return engine_->done();
}

const Head& MessageParser::head() const {
  return engine_->head;
}

std::string format_head(std::string_view first_line, const Fields& fields) {
  std::string text = cat(first_line, "\r\n");
  for (const auto& [name, value] : fields) text += cat(name, ": ", value, "\r\n");
  return text + "\r\n";
}

std::string status_line(Status status) {
  const auto number = static_cast<unsigned>(status);
  return cat("HTTP/1.1 ", number, " ",
             std::string_view(beast::http::obsolete_reason(beast::http::int_to_status(number))));
}

std::string format_chunk(std::string_view bytes) {
  std::array<char, 2 * sizeof(size_t)> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), bytes.size(), 16).ptr;
  return cat(std::string_view(digits.data(), end), "\r\n", bytes, "\r\n");
}

}  // namespace forkd::http
