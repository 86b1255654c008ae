// HTTP, Connect, JSON and uploads from a hostile client, and responses from a hostile server in a guest.
#include <boost/json/parse.hpp>
#include <deque>

#include "forkd/e2b/router.h"
#include "forkd/http/encoding.h"
#include "forkd/http/upload_body.h"
#include "tests/fuzz/http_daemon.h"
#include "tests/fuzz/script.h"

namespace forkd::fuzz {
namespace web {
namespace {

using namespace forkd::http;
using namespace std::string_literals;

enum Kind : uint8_t { request = 1, raw_bytes, guest_output, guest_items, failing_call, failure, paused, piece_bytes };
// Of a request, whose lengths the harness works out.
enum Member : uint8_t { line = 1, body, envelope, chunked };

std::string request_text(const Script& parts) {
  std::string head, contents;
  for (const Step& part : parts.steps()) {
    if (part.kind == line) head += cat(part.bytes, "\r\n");
    if (part.kind == body) contents += part.bytes;
    if (part.kind == envelope) append_frame(contents += '\0', part.bytes);
  }
  if (!parts.number(chunked)) return cat(head, "Content-Length: ", contents.size(), "\r\n\r\n", contents);
  return cat(head, "Transfer-Encoding: chunked\r\n\r\n", format_chunk(contents), format_chunk(""));
}

struct Message {
  Head head;
  std::string body;
};

// Cuts a message from the front. Nothing if that is malformed or cut short.
std::optional<Message> take_message(std::string& stream, MessageParser::Kind kind, size_t piece = SIZE_MAX) {
  MessageParser parser(kind);
  std::string input, contents;
  std::string_view rest = stream;
  try {
    while (!parser.done()) {
      const size_t before = input.size();
      contents += parser.feed(input);
      if (input.size() < before || parser.done()) continue;
      if (rest.empty()) parser.feed_end();
      input += rest.substr(0, piece);
      rest.remove_prefix(std::min(piece, rest.size()));
    }
  } catch (const Failure&) {
    return {};
  }
  stream = cat(input, rest);
  return Message{parser.head(), contents};
}

std::string parts_in(const Message& message, size_t piece) {
  std::string seen;
  try {
    MultipartDecoder decoder(message.head.field("content-type"));
    for (size_t at = 0; at < message.body.size(); at += piece) {
      decoder.feed(std::string_view(message.body).substr(at, piece));
      while (const auto event = decoder.next()) {
        const bool is_edge = event->kind != MultipartDecoder::Event::Kind::contents;
        seen += cat(is_edge ? "|" : "", event->bytes, event->file_name.value_or(""));
      }
    }
    return decoder.done() ? seen : "cut short";
  } catch (const Failure&) {
    return "refused";
  }
}

// Where a message ends must not depend on how it arrives, or one request could hide another.
void check_cuts(const std::string& stream, size_t piece) {
  std::string rest = stream, other_rest = stream;
  const auto whole = take_message(rest, MessageParser::Kind::request);
  const auto pieced = take_message(other_rest, MessageParser::Kind::request, piece);
  if (!whole || !pieced) return;
  require(whole->head.target == pieced->head.target && whole->head.fields == pieced->head.fields &&
              whole->body == pieced->body && rest == other_rest,
          "a request is the same wherever it is cut");
  if (whole->head.media_type() != "multipart/form-data") return;
  require(parts_in(*whole, piece) == parts_in(*whole, whole->body.size()), "parts are the same wherever they are cut");
}

struct Served {
  bool is_head = false;
  bool whole = false;  // Otherwise the connection was cut.
  bool proxied = false;
};

void require_json(std::string_view text) {
  boost::json::error_code error;
  boost::json::parse(text, error);
  require(!error, printable(text), " is JSON");
}

void check_own_response(const Message& response) {
  require(response.head.status != Status::internal, "no request causes an internal error, as in ", response.body);
  if (response.body.empty()) return;
  if (response.head.media_type() == "application/json") require_json(response.body);
  if (response.head.media_type() != "application/connect+json") return;
  constexpr char end_of_stream = 2;
  for (std::string rest = response.body; !rest.empty();) {
    const char flags = rest.front();
    const auto text = take_frame(rest.erase(0, 1));
    require(text && flags == (rest.empty() ? end_of_stream : 0), "envelopes are whole, and the last ends the stream");
    require_json(text.value_or(""));
    require(!text.value_or("").starts_with(R"({"error":{"code":"internal")"), "no call causes an internal error");
  }
}

void check_responses(std::string stream, const std::vector<Served>& all) {
  constexpr std::string_view interim = "HTTP/1.1 100 Continue\r\n\r\n";
  for (const Served& served : all) {
    if (stream.starts_with(interim)) stream.erase(0, interim.size());
    if (!served.whole || stream.starts_with("HTTP/1.1 101 ")) return;
    const auto response =
        take_message(stream, served.is_head ? MessageParser::Kind::response_to_head : MessageParser::Kind::response);
    if (!response) return require(false, "each request gets a whole response, unlike ", printable(stream));
    if (!served.proxied) check_own_response(*response);
  }
  require(stream.empty(), "nothing follows the last response");
}

void check_passed_to_guest(std::string stream) {
  const auto passed = take_message(stream, MessageParser::Kind::request);
  if (!passed) return;
  require(stream.empty() || passed->head.upgrade, "a guest gets one request");
  for (const char* name : {"x-api-key", "x-access-token", "e2b-traffic-access-token"}) {
    require(passed->head.field(name).empty(), "a guest gets no credential");
  }
}

// What the server does with a connection.
Task<> serve_client(Handler& router, Fd fd, std::vector<Served>& all) {
  const Executor executor = co_await asio::this_coro::executor;
  Socket socket(executor, std::move(fd), "the client");
  const Settings settings;
  const std::function<void()> on_admitted = [] {};
  std::string input;
  for (bool again = true; again;) {
    Exchange exchange(socket, input, settings);
    all.emplace_back();
    std::optional<Failure> refusal;
    try {
      const bool arrived = co_await exchange.read_head();
      if (!arrived) co_return all.pop_back();
      co_await router.serve(exchange, on_admitted);
    } catch (const std::exception& error) {
      if (exchange.begun()) co_return;
      refusal = Failure::from(error);
    }
    if (refusal) co_await router.respond_with_failure(exchange, *refusal);
    const Head& asked = exchange.request();
    all.back() = {.is_head = asked.method == "HEAD",
                  .whole = true,
                  .proxied = !refusal && !(asked.field("e2b-sandbox-port") + asked.field("host")).empty()};
    again = exchange.reusable();
  }
}

void run(std::string_view input) {
  const Script script(input);
  std::string stream;
  for (const Step& action : script.steps()) {
    if (action.kind == request) stream += request_text(Script(action.bytes));
    if (action.kind == raw_bytes) stream += action.bytes;
  }
  constexpr size_t most_pieces = 32;
  const size_t piece = std::clamp<size_t>(script.number(piece_bytes).value_or(SIZE_MAX), 1, stream.size() + 1);
  check_cuts(stream, piece);

  // A paused sandbox's metrics come without a wait between two samples.
  GuestSide guest{.output = script.all(guest_output),
                  .failing_call = script.number(failing_call),
                  .paused = script.number(paused) || stream.find("metrics") != std::string::npos};
  if (!guest.items.ParseFromString(std::string(script.bytes(guest_items)))) guest.items.Clear();
  constexpr std::array codes{proto::Error::NOT_FOUND, proto::Error::CONFLICT, proto::Error::EXHAUSTED,
                             proto::Error::PERMISSION_DENIED};
  guest.failure = codes.at(script.number(failure).value_or(0) % codes.size());

  asio::io_context loop(1);
  std::deque<GrantingDaemon> daemons;
  e2b::Router router({}, [&] { return std::move(daemons.emplace_back(guest).peer.theirs); }, {loop.get_executor()});
  Peer client;
  std::vector<Served> served;
  spawn(loop.get_executor(), serve_client(router, std::move(client.theirs), served));
  const auto settle = [&] {
    for (bool moved = true; moved;) {
      moved = client.pump();
      moved |= run_ready(loop);
      for (GrantingDaemon& each : daemons) moved |= !each.peer.ended && each.pump();
    }
  };
  for (size_t at = 0, count = 1; at < stream.size(); ++count) {
    const size_t size = count == most_pieces ? stream.size() : piece;
    client.unsent += stream.substr(std::exchange(at, at + size), size);
    settle();
  }
  client.end_output();
  settle();
  require(loop.stopped(), "nothing outlives its client");
  check_responses(client.received, served);
  for (const GrantingDaemon& each : daemons) check_passed_to_guest(each.sent_to_port);
}

std::vector<std::string> seeds() {
  const std::string id = "00000000000000aa";
  const auto ask = [](const std::string& start, const std::string& more = "") {
    return step(request, step(line, start + " HTTP/1.1") + step(line, "X-API-Key: e2b_key") + more);
  };
  const auto ask_agent = [&](const std::string& start, const std::string& type, const std::string& more) {
    return ask(start, step(line, "E2b-Sandbox-Id: " + id) + step(line, "Content-Type: " + type) + more);
  };
  const std::string process = R"({"process":{"cmd":"a","args":["b"],"envs":{"A":"b"},"cwd":"~","tag":"tag"},)"
                              R"("pty":{"size":{"rows":1}},"input":{"stdin":"YQ=="},"signal":9})";
  const std::string file = R"({"path":"~/a","source":"a","destination":"b/c","depth":"2","watcherId":"w"})";
  const std::string options =
      R"({"templateID":"a","timeout":1,"count":2,"metadata":{"a":"b"},"envVars":{"A":"b"},"autoPause":true,)"
      R"("network":{"allowOut":["a.test"],"denyOut":["0.0.0.0/0"]},"volumeMounts":[{"name":"v","path":"/v"}]})";
  const std::string streaming = "application/connect+json";
  proto::FileItems items;
  items.add_items()->mutable_entry()->set_path("a/../b");
  items.mutable_items(0)->mutable_entry()->set_modified_unix_ns(-1);
  items.add_items()->mutable_change()->set_path("a");
  const std::string guest = step(guest_items, items.SerializeAsString()) + step(guest_output, "output");

  std::vector<std::string> all{
      ask("POST /sandboxes", step(body, options)) + ask("DELETE /templates/a%3Ab") + step(piece_bytes, 7),
      ask("GET "
          "/v2/"
          "sandboxes?metadata=a%3Db&state=running&startedAfter=2025-01-31T12:00:00.5%2B01:00&limit=1&nextToken=1-a") +
          ask("GET /snapshots?name=name&order=asc") + step(failing_call, 3) + step(failure),
      ask_agent("POST /process.Process/StreamInput", streaming,
                step(envelope, R"({"start":{"process":{"pid":1}}})") +
                    step(envelope, R"({"data":{"input":{"pty":"YQ"}}})") + step(line, "Expect: 100-continue") +
                    step(chunked)),
      ask_agent("POST /filesystem.Filesystem/WatchDir", streaming, step(envelope, file)) + guest,
      ask_agent("POST /files", "multipart/form-data; boundary=\"b\"",
                step(body, "--b\r\nContent-Disposition: form-data; name=file; filename=\"a%22\"\r\n\r\nc\r\n--b--")) +
          ask_agent("GET /files?path=a&username=u", "", "") + guest + step(piece_bytes, 40),
      ask_agent("POST /files?path=a", "application/octet-stream",
                step(line, "Content-Encoding: gzip") + step(body, "\x1f\x8b\x08\0\0\0\0\0\0\3\3\0\0\0\0\0\0\0\0\0"s)),
      ask("POST /a", step(line, "Host: 80-" + id + ".test") + step(body, "b") + step(chunked)) + ask("GET /health") +
          step(guest_output, "HTTP/1.1 103 Early\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n") +
          step(guest_output, "1;a=b\r\nc\r\n0\r\nA: b\r\n\r\n"),
      ask_agent(
          "GET /", "",
          step(line, "E2b-Sandbox-Port: 80") + step(line, "Connection: upgrade") + step(line, "Upgrade: websocket")) +
          step(raw_bytes, "frames") + step(guest_output, "HTTP/1.1 101 Yes\r\nUpgrade: websocket\r\n\r\nframes")};
  for (const char* route : {"connect", "pause", "timeout", "refreshes", "fork", "snapshots"}) {
    all.push_back(ask(cat("POST /sandboxes/", id, "/", route), step(body, options)));
  }
  for (const char* method : {"Start", "Connect"}) {
    all.push_back(ask_agent(cat("POST /process.Process/", method), streaming,
                            step(line, "Authorization: Basic dTo=") + step(line, "Connect-Timeout-Ms: 9999999") +
                                step(envelope, process)) +
                  guest);
  }
  for (const char* method : {"List", "SendInput", "SendSignal", "Update"}) {
    all.push_back(ask_agent(cat("POST /process.Process/", method), "application/json", step(body, process)) + guest);
  }
  for (const char* method : {"Stat", "ListDir", "MakeDir", "Move", "Remove", "CreateWatcher", "GetWatcherEvents"}) {
    all.push_back(ask_agent(cat("POST /filesystem.Filesystem/", method), "application/json", step(body, file)) + guest);
  }
  return all;
}

}  // namespace
}  // namespace web

const Target http_target{"http", web::run, web::seeds};

}  // namespace forkd::fuzz
