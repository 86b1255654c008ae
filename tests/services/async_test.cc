#include <catch2/catch.hpp>

#include "base/async/semaphore.h"
#include "base/async/workers.h"
#include "base/error.h"
#include "tests/services/on_loops.h"

namespace forkd::test {
namespace {

Task<size_t> own_loop_unless(bool fails) {
  if (fails) fail(ErrorCode::conflict, "on loop ", Loops::current());
  co_return Loops::current();
}

Task<> count_slowly(KeyedMutex& mutex, size_t& count, size_t rounds) {
  for (size_t round = 0; round < rounds; ++round) {
    const auto permit = co_await mutex.acquire("count");
    const size_t seen = count;
    co_await run_blocking([] {});
    count = seen + 1;
  }
}

}  // namespace

TEST_CASE("A task on another loop brings back its result or its error") {
  Loops loops(2);
  const RunningLoops running(loops);
  CHECK(start_on(loops[0], run_on(loops[1], own_loop_unless(false))).get() == 1);
  CHECK(start_on(loops[1], run_on(loops[1], own_loop_unless(false))).get() == 1);
  CHECK_THROWS_WITH(start_on(loops[1], run_on(loops[0], own_loop_unless(true))).get(), "on loop 0");
}

TEST_CASE("A keyed mutex keeps the tasks of several loops apart, and loses none") {
  constexpr size_t rounds = 500;
  Loops loops(4);
  KeyedMutex mutex;
  size_t count = 0;
  const RunningLoops running(loops);
  std::vector<std::future<void>> tasks;
  for (const Executor& loop : loops.all()) tasks.push_back(start_on(loop, count_slowly(mutex, count, rounds)));
  for (auto& task : tasks) task.get();
  CHECK(count == loops.size() * rounds);
}

TEST_CASE("A keyed mutex does not hold up another key") {
  Loops loops(1);
  KeyedMutex mutex;
  const RunningLoops running(loops);
  Semaphore::Permit first = start_on(loops[0], mutex.acquire("a")).get();
  auto second = start_on(loops[0], mutex.acquire("a"));
  start_on(loops[0], mutex.acquire("b")).get();
  CHECK(second.wait_for(Clock::duration()) == std::future_status::timeout);
  first.reset();
  CHECK(second.get());
}

}  // namespace forkd::test
