#include "forkd/http/connection_limit.h"

#include <boost/asio/io_context.hpp>
#include <catch2/catch.hpp>

namespace forkd::http {
namespace {

TEST_CASE("The connection that has been idle longest is closed, on its own loop") {
  asio::io_context loop, other_loop;
  ConnectionLimit limit(3);
  std::string closed;
  ConnectionLimit::Slot busy(limit, loop.get_executor(), [&] { closed += "busy "; });
  ConnectionLimit::Slot used(limit, loop.get_executor(), [&] { closed += "used "; });
  ConnectionLimit::Slot idle(limit, other_loop.get_executor(), [&] { closed += "idle "; });
  CHECK(busy.set_busy());
  used.set_idle();

  const ConnectionLimit::Slot newest(limit, loop.get_executor(), [&] { closed += "newest "; });
  CHECK_FALSE(idle.set_busy());
  loop.run();
  CHECK(closed.empty());
  other_loop.run();
  CHECK(closed == "idle ");
}

TEST_CASE("A connection that ends before its eviction reaches it is left alone, and counted out once") {
  asio::io_context loop;
  ConnectionLimit limit(1);
  size_t closed = 0;
  std::optional<ConnectionLimit::Slot> first(std::in_place, limit, loop.get_executor(), [&] { ++closed; });
  ConnectionLimit::Slot second(limit, loop.get_executor(), [&] { ++closed; });
  first.reset();
  loop.run();
  CHECK(closed == 0);

  CHECK(second.set_busy());
  ConnectionLimit::Slot third(limit, loop.get_executor(), [] {});
  CHECK_FALSE(third.set_busy());
}

}  // namespace
}  // namespace forkd::http
