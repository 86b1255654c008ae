#include <catch2/catch.hpp>
#include <filesystem>

#include "proto/api.pb.h"
#include "snapshot/store/eviction.h"
#include "tests/snapshot/contents.h"

namespace forkd::test {

using namespace snapshot;
using Purpose = SnapshotWriter::Purpose;

namespace {

constexpr uint64_t a_little = 64 * kib;

Made write_for(Purpose purpose, Store& store, const Made& parent, const Seeds& memory) {
  SnapshotWriter writer(store, parent.snapshot);
  for (const auto& [page, seed] : memory) writer.add_memory(page, pages_of(memory, page, 1));
  return {writer.finish(parent.snapshot->description(), purpose), parent.memory + memory, parent.disk};
}

uint64_t own_pages(Store& store, const Made& made) {
  return store.inspect(made.snapshot->id()).own_bytes() / page_bytes;
}

uint64_t folder_bytes(Store& store, const TempDir& state) {
  uint64_t bytes = 0;
  for (const std::string& name : data_files(store, state)) bytes += std::filesystem::file_size(data_path(state, name));
  return bytes;
}

}  // namespace

TEST_CASE("a sandbox that is paused again and again stores at most twice its live pages") {
  const TempDir state;
  Store store(state.path());
  Made made = make_root(store, run_of(0, 20, 2), run_of(0, 20, 2));
  const uint64_t roots = folder_bytes(store, state);
  for (uint32_t cycle = 0; cycle < 60; ++cycle) {
    // In memory the new page shares its chunk with pages that the next cycle overwrites.
    const Seeds changes = run_of(100, 100, 4 + (2 * cycle)) + run_of(300 + cycle, 1, 2);
    made = make_child(store, made, changes, changes);
    const uint64_t live = uint64_t{2} * (101 + cycle) * page_bytes;
    REQUIRE(store.unshared_bytes(made.snapshot->id()) >= live);
    REQUIRE(store.unshared_bytes(made.snapshot->id()) <= (2 * live) + a_little);
    REQUIRE(folder_bytes(store, state) - roots <= (2 * live) + a_little);
  }
  CHECK(holds(made));
  CHECK_NOTHROW(store.verify(made.snapshot->id()));
}

TEST_CASE("a child copies nothing out of the layers of its root, or of a name") {
  const TempDir state;
  Store store(state.path());
  const Made root = make_root(store, run_of(0, 100, 2));
  const Made named = make_child(store, make_child(store, root, run_of(100, 100, 2)), run_of(200, 100, 2));
  store.tag(named.snapshot, "named");
  const Seeds changes = run_of(0, 90, 4) + run_of(100, 90, 4) + run_of(200, 90, 4);
  const Made child = make_child(store, named, changes);
  CHECK(own_pages(store, child) == 270);
  CHECK(store.unshared_bytes(child.snapshot->id()) / page_bytes == 270);

  store.remove("named");
  CHECK(store.unshared_bytes(child.snapshot->id()) / page_bytes == 470);
  const Made later = make_child(store, child, {});
  CHECK(own_pages(store, later) == 20);
  CHECK(store.unshared_bytes(later.snapshot->id()) / page_bytes == 290);
  CHECK(holds(later));
}

TEST_CASE("a branch copies little, and chains of branches and of commits stay small") {
  const TempDir state;
  Store store(state.path());
  Made made = make_root(store, run_of(0, 1, 2), {}, 2048);
  {
    const Made paused = make_child(store, made, run_of(100, 1000, 2));
    CHECK(own_pages(store, write_for(Purpose::branch, store, paused, run_of(100, 600, 0))) == 0);
    CHECK(own_pages(store, write_for(Purpose::pause, store, paused, run_of(100, 600, 0))) == 400);
  }
  const Purpose purpose = GENERATE(Purpose::branch, Purpose::commit);
  for (uint32_t cycle = 0; cycle < 30; ++cycle) {
    made = write_for(purpose, store, made, run_of(100, 100, 4 + (2 * cycle)) + run_of(300 + cycle, 1, 2));
    if (purpose == Purpose::commit) store.tag(made.snapshot, "checkpoint");
  }
  // The name and its history each keep a layer, which the newest could not yet leave.
  CHECK(store.inspect(made.snapshot->id()).stored_bytes() < (purpose == Purpose::commit ? 500 : 260) * page_bytes);
  CHECK(holds(made));
}

TEST_CASE("a damaged layer is not compacted, and does not keep a sandbox from pausing") {
  const TempDir state;
  Store store(state.path());
  const Made paused = make_child(store, make_root(store, run_of(0, 1, 2)), run_of(100, 200, 2));
  flip_page(state, *paused.snapshot, 299);
  const Made again = make_child(store, paused, run_of(100, 170, 4));
  CHECK(holds(make_child(store, again, run_of(290, 10, 6))));
}

TEST_CASE("eviction takes the least recently used first, and a chain from its end") {
  const LayerSizes sizes{{"a1", 10}, {"a2", 10}, {"b1", 10}, {"b2", 10}, {"c", 10}};
  const std::vector<Evictable> entries{{"a1", 1, {"kept", "a1"}}, {"a2", 7, {"kept", "a1", "a2"}},
                                       {"b1", 3, {"b1"}},         {"b2", 4, {"b1", "b2"}},
                                       {"c", 5, {"c"}},           {"costs nothing", 0, {"kept"}}};
  using Names = std::vector<std::string>;
  CHECK(choose_evictions(entries, sizes, 50).empty());
  CHECK(choose_evictions(entries, sizes, 49) == Names{"b2"});
  CHECK(choose_evictions(entries, sizes, 30) == Names{"b2", "b1"});
  CHECK(choose_evictions(entries, sizes, 0) == Names{"b2", "b1", "c"});
}

TEST_CASE("a name's last use outlives the store, and only what a cache alone keeps counts against its budget") {
  const TempDir state;
  {
    Store store(state.path());
    for (const std::string name : {"t@cache:built", "t@cache:a", "t@cache:b", "t@cache:c", "u@cache:a"}) {
      store.tag(make_root(store, {}, run_of(0, 100, 2)).snapshot, name);
      store.touch(name);
    }
    store.tag(store.resolve("t@cache:built"), "golden");
    store.touch("t@cache:a");
  }
  Store store(state.path());
  CHECK(store.evict("t@cache:", 310 * page_bytes) == 0);
  CHECK(store.evict("t@cache:", 210 * page_bytes) == 1);
  CHECK_FALSE(store.has_name("t@cache:b"));
  CHECK(store.evict("t@cache:", 0) == 1);
  for (const char* name : {"t@cache:built", "t@cache:a", "u@cache:a"}) CHECK(store.has_name(name));
}

}  // namespace forkd::test
