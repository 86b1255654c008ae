#include <catch2/catch.hpp>
#include <csignal>

#include "base/child.h"
#include "base/error.h"
#include "base/file.h"
#include "base/frame.h"
#include "base/number.h"
#include "base/packet_socket.h"
#include "base/units.h"
#include "base/unix_socket.h"
#include "tests/support/temp_dir.h"

namespace forkd {

using Catch::Contains;
using namespace std::chrono_literals;

TEST_CASE("A number is all of its text, and fits its type and its bounds") {
  CHECK(parse_number<uint16_t>("65535") == 65535);
  CHECK(parse_number("0.5", 0.0, 1.0) == 0.5);
  for (const char* text : {"", "65536", "-1", "+1", " 1", "1 ", "1x"}) CHECK_FALSE(parse_number<uint16_t>(text));
  for (const char* text : {"nan", "inf", "-0.1", "1.1"}) CHECK_FALSE(parse_number(text, 0.0, 1.0));
}

TEST_CASE("every usual spelling of a size gives the same bytes") {
  CHECK(parse_size(GENERATE("512M", "512m", "512MiB", "512 MB", "0.5G", " 524288k ", "536870912")) == 512 * mib);
}

TEST_CASE("what is not a size is refused") {
  CHECK_THROWS_WITH(parse_size(GENERATE("", "M", "-1G", "1,5G", "nan", "inf", "1G2", "99999999T")),
                    Contains("is not a size"));
}

TEST_CASE("a duration is the sum of its parts") {
  CHECK(parse_duration("1h30m") == 90min);
  CHECK(parse_duration("250ms") == 250ms);
  CHECK(parse_duration("1.5") == 1500ms);
  CHECK_THROWS_WITH(parse_duration(GENERATE("", "1 2", "5x", "-3s")), Contains("is not a duration"));
}

TEST_CASE("frames come out whole when they arrive a byte at a time") {
  const std::vector<std::string> sent = {"one", "", std::string(20000, 'x')};
  std::string stream;
  for (const auto& payload : sent) append_frame(stream, payload);
  FrameDecoder decoder;
  std::vector<std::string> received;
  for (const char byte : stream) {
    decoder.space()[0] = byte;
    decoder.commit(1);
    while (const auto frame = decoder.next()) received.emplace_back(*frame);
  }
  CHECK(received == sent);
  CHECK_FALSE(decoder.holds_partial_frame());
}

TEST_CASE("an oversized frame is refused on its header alone") {
  FrameDecoder decoder;
  std::ranges::fill(decoder.space().first(frame_header_bytes), '\x7f');
  decoder.commit(frame_header_bytes);
  CHECK_THROWS_WITH(decoder.next(), Contains("exceeds the limit"));
}

TEST_CASE("a packet carries its descriptors, and outlives a sender that left input unread") {
  auto [near, far] = make_packet_socket_pair();
  const Fd file = make_sealed_file("test", "seven b");
  REQUIRE(send_packet(far.get(), "unread", Wait::no) == Transfer::done);
  REQUIRE(send_packet(near.get(), "hello", Wait::no, std::array{file.get()}) == Transfer::done);
  near.reset();

  std::array<char, 16> buffer{};
  const Packet packet = receive_packet(far.get(), buffer, Wait::no, 1);
  CHECK(packet.bytes == "hello");
  CHECK(file_size(packet.descriptors.at(0).get()) == 7);
  CHECK(receive_packet(far.get(), buffer, Wait::no).outcome == Transfer::closed);
}

TEST_CASE("a child reports its status as a shell would") {
  CHECK(Child({"sh", "-c", "exit $CODE"}, {.environment = {"CODE=3"}}).wait() == 3);
  Child sleeper({"sleep", "60"}, {});
  CHECK_FALSE(sleeper.wait_for(1ms));
  sleeper.signal(SIGTERM);
  CHECK(sleeper.wait() == 128 + SIGTERM);
  CHECK_THROWS_WITH(Child({"no-such-program"}, {}), Contains("not installed"));
}

TEST_CASE("a listener displaces neither a live socket nor a file") {
  const test::TempDir folder;
  const UnixListener first(folder / "socket");
  CHECK_THROWS_WITH(UnixListener(folder / "socket"), Contains("already listens"));
  replace_file(folder / "file", "kept");
  CHECK_THROWS_WITH(UnixListener(folder / "file"), Contains("not a socket"));
  CHECK(read_file(folder / "file") == "kept");
}

}  // namespace forkd
