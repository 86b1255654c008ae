#include "forkd/fleet/gateway/idle_streams.h"

#include <catch2/catch.hpp>

namespace forkd::fleet {
namespace {

struct FakeStream {
  bool is_closed() const { return closed; }
  size_t number = 0;
  bool closed = false;
};

std::vector<size_t> take_all(IdleStreams<FakeStream>& idle) {
  std::vector<size_t> numbers;
  while (const auto stream = idle.take()) numbers.push_back(stream->number);
  return numbers;
}

TEST_CASE("only so many idle streams stay open, and the newest serves first") {
  IdleStreams<FakeStream> idle;
  for (size_t number = 0; number <= max_idle_streams; ++number)
    idle.put(std::make_unique<FakeStream>(FakeStream{number}), {});
  const std::vector<size_t> taken = take_all(idle);
  REQUIRE(taken.size() == max_idle_streams);
  CHECK(taken.front() == max_idle_streams);
  CHECK(taken.back() == 1);
}

TEST_CASE("a stream that has been idle for too long, or that its node has closed, serves nobody") {
  IdleStreams<FakeStream> idle;
  const IdleStreams<FakeStream>::Time start, later = start + std::chrono::seconds(1);
  idle.put(std::make_unique<FakeStream>(FakeStream{1}), start);
  idle.put(std::make_unique<FakeStream>(FakeStream{2}), later);
  idle.put(std::make_unique<FakeStream>(FakeStream{3, true}), later);
  idle.close_expired(start + max_stream_idle_time);
  CHECK(take_all(idle) == std::vector<size_t>{2});
}

}  // namespace
}  // namespace forkd::fleet
