#include <zlib.h>

#include <catch2/catch.hpp>

#include "base/base64.h"
#include "base/random.h"
#include "forkd/e2b/text.h"
#include "forkd/http/encoding.h"
#include "forkd/http/message_parser.h"
#include "forkd/http/upload_body.h"

namespace forkd::http {
namespace {

using Catch::Contains;

// Each part as <FIELD:FILE>CONTENTS| and a final dot.
std::string decode_parts(std::string_view body, size_t piece_bytes) {
  using Kind = MultipartDecoder::Event::Kind;
  MultipartDecoder decoder(R"(multipart/form-data; charset=utf-8; Boundary="edge")");
  std::string seen;
  for (size_t offset = 0; offset < body.size(); offset += piece_bytes) {
    decoder.feed(body.substr(offset, piece_bytes));
    while (const auto event = decoder.next()) {
      if (event->kind == Kind::part_begins) seen += cat("<", event->bytes, ":", event->file_name.value_or("-"), ">");
      if (event->kind == Kind::contents) seen += event->bytes;
      if (event->kind == Kind::part_ends) seen += "|";
    }
  }
  return seen + (decoder.done() ? "." : "");
}

std::string gzipped(std::string bytes) {
  z_stream stream{};
  REQUIRE(deflateInit2(&stream, 1, Z_DEFLATED, MAX_WBITS + 16, MAX_MEM_LEVEL, Z_DEFAULT_STRATEGY) == Z_OK);
  std::string packed(::deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  REQUIRE(::deflate(&stream, Z_FINISH) == Z_STREAM_END);
  packed.resize(stream.total_out);
  ::deflateEnd(&stream);
  return packed;
}

TEST_CASE("A multipart body gives the same parts wherever it is cut") {
  const std::string body =
      "preamble\r\n--edge\r\nContent-Disposition: form-data; name=\"file\"; filename=\"/a;b/%22c\\\\d 100%\"\r\n"
      "Content-Type: text/plain\r\n\r\none\r\n--edg\r\n\r\n"
      "--edge\r\ncontent-disposition: form-data; name=note\r\n\r\n\r\n"
      "--edge\r\n\r\nbare\r\n--edge--\r\nepilogue";
  for (size_t piece_bytes = 1; piece_bytes <= body.size(); ++piece_bytes) {
    REQUIRE(decode_parts(body, piece_bytes) == "<file:/a;b/\"c\\d 100%>one\r\n--edg\r\n|<note:->|<:->bare|.");
  }
}

TEST_CASE("A multipart body that is cut short or has an endless head is not taken for whole") {
  CHECK(decode_parts("--edge\r\n\r\n0123456789", 5) == "<:->012");
  CHECK_THROWS_WITH(decode_parts("--edge\r\n" + std::string(20 * kib, 'x'), kib), Contains("at most"));
  CHECK_THROWS_WITH(decode_parts("--edge\r\nContent-Disposition: a; name=\"b\r\n\r\n", 5), Contains("no end"));
  CHECK_THROWS_WITH(MultipartDecoder("multipart/form-data"), Contains("boundary"));
}

TEST_CASE("Gzip is unpacked in bounded pieces, across members") {
  const std::string first = random_bytes(100 * kib), second(4 * mib, 'z');
  const std::string packed = gzipped(first) + gzipped("") + gzipped(second);
  const size_t piece_bytes = GENERATE(7, 64 * kib, 1 * mib);
  GzipDecoder decoder;
  std::string unpacked;
  size_t largest = 0;
  for (size_t offset = 0; offset < packed.size(); offset += piece_bytes) {
    decoder.feed(packed.substr(offset, piece_bytes));
    for (std::string piece = decoder.next(); !piece.empty(); piece = decoder.next()) {
      largest = std::max(largest, piece.size());
      unpacked += piece;
    }
  }
  CHECK(decoder.done());
  CHECK(largest <= 64 * kib);
  CHECK((unpacked == first + second));
  decoder.feed("no gzip");
  CHECK_THROWS_WITH(decoder.next(), Contains("gzip"));
}

TEST_CASE("A message is parsed byte by byte, and what follows it is left") {
  const std::string stream = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nA: b\r\n\r\n" +
                             format_chunk("0123456789ab") + "0\r\nLate: c\r\n\r\nnext";
  MessageParser parser(MessageParser::Kind::response);
  std::string input, body;
  for (const char byte : stream) body += parser.feed(input += byte);
  CHECK(parser.done());
  CHECK(body == "0123456789ab");
  CHECK(input == "next");
  CHECK(parser.head().field("a") == "b");
  CHECK(parser.head().field("late").empty());
}

TEST_CASE("A head has the same limit however it is cut") {
  const size_t piece_bytes = GENERATE(1 * kib, 20 * kib, 64 * kib);
  const auto parses = [&](size_t head_bytes) {
    std::string head = "GET / HTTP/1.1\r\n";
    while (head.size() + 2 * kib < head_bytes) head += cat("A: ", std::string(kib, 'a'), "\r\n");
    head += "B: ";
    head.resize(head_bytes - 4, 'b');
    head += "\r\n\r\n";
    MessageParser parser(MessageParser::Kind::request);
    std::string input;
    for (size_t offset = 0; offset < head.size(); offset += piece_bytes) {
      parser.feed(input += head.substr(offset, piece_bytes));
    }
    return parser.has_head();
  };
  CHECK(parses(max_head_bytes - kib));
  CHECK_THROWS_WITH(parses(max_head_bytes + kib), Contains("head has at most"));
}

TEST_CASE("Only a response without a length may end with its stream") {
  const auto end_after = [](std::string input) {
    MessageParser parser(MessageParser::Kind::response);
    parser.feed(input);
    parser.feed(input);
    parser.feed_end();
    return parser.done();
  };
  CHECK(end_after("HTTP/1.0 200 OK\r\n\r\nbody"));
  CHECK_THROWS(end_after("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nbody"));
  CHECK_THROWS(end_after("HTTP/1.1 200"));
  CHECK_THROWS(end_after(""));
}

TEST_CASE("A query may hold any byte, escaped or not") {
  using Values = std::map<std::string, std::string>;
  for (int code = 0; code <= UINT8_MAX; ++code) {
    const std::string byte(1, static_cast<char>(code));
    CHECK(parse_query("a=%" + to_hex(byte)) == Values{{"a", byte}});
    if (byte != "&" && byte != "+")
      CHECK(parse_query("a=" + byte + "z&b=%41") == Values{{"a", byte + "z"}, {"b", "A"}});
    CHECK(percent_decoded("%" + to_hex(byte) + byte) == byte + byte);
  }
  CHECK(parse_query("").empty());
  CHECK(parse_query("&&=a&b=c=d&%") == Values{{"", "a"}, {"b", "c=d"}, {"%", ""}});
  CHECK(percent_decoded("%%41%4%41+%") == "%A%4A+%");
}

TEST_CASE("Values keep through their spellings") {
  for (size_t size = 0; size < 8; ++size) {
    const std::string bytes = random_bytes(size);
    CHECK(from_base64(to_base64(bytes)) == bytes);
  }
  CHECK(from_base64("-_8") == "\xfb\xff");
  for (const char* text : {"a", "a=bc", "ab c", "ab*c"}) CHECK_THROWS(from_base64(text));
  CHECK(parse_query("a=1+%2B%zz%4&b&a=2") == std::map<std::string, std::string>{{"a", "1 +%zz%4,2"}, {"b", ""}});
  CHECK(e2b::format_time(-1000) == "1969-12-31T23:59:59.999999Z");
  CHECK(e2b::parse_time("1970-01-01T01:00:02.5+01:00") == 2'500'000'000);
  CHECK(e2b::parse_time(e2b::format_time(1'700'000'000'000'001'000)) == 1'700'000'000'000'001'000);
  CHECK(e2b::as_utf8("é") == "é");
  CHECK(e2b::as_utf8("a\xff") == "a\\xff");
}

}  // namespace
}  // namespace forkd::http
