#include <catch2/catch.hpp>

#include "base/huge_pages.h"
#include "tests/snapshot/clone.h"

namespace forkd::test {
namespace {

constexpr uint32_t block_pages = pages_per_huge_page;

// The first three of six blocks are half full and in use. The fourth is in use but nearly empty, the fifth is full but
// unused, and the last is empty.
Made make_root_with_blocks(snapshot::Store& store) {
  Seeds memory = run_of(3 * block_pages, 8, 1) + run_of(4 * block_pages, block_pages, 1);
  proto::SnapshotDescription description = describe(6 * block_pages);
  for (uint32_t block = 0; block < 4; ++block) {
    if (block < 3) memory = memory + run_of(block * block_pages, block_pages / 2, 3);
    add_run(*description.mutable_working_set()->mutable_fork_reads(), block * block_pages, 8);
  }
  Made root = make_root(store, memory, {}, 6 * block_pages);
  root.snapshot = snapshot::SnapshotWriter::repack(store, root.snapshot, description);
  return root;
}

TEST_CASE("huge pages are for blocks that are in use, full enough, and unchanged in a child") {
  const TempDir state;
  snapshot::Store store(state.path());
  const Made root = make_root_with_blocks(store);
  CHECK(root.snapshot->huge_blocks() == std::vector<uint32_t>{0, 1, 2});
  const Made child = make_child(store, root, run_of(5, 1, 7) + run_of(block_pages, block_pages / 2, 0));
  CHECK(child.snapshot->huge_blocks() == std::vector<uint32_t>{2});

  snapshot::PageServer server;
  for (const Made* made : {&root, &child}) {
    for (const uint32_t block : made->snapshot->huge_blocks()) {
      const auto region =
          std::ranges::upper_bound(made->snapshot->regions(), block * block_pages, {}, &snapshot::Region::end);
      CHECK(region->backing == snapshot::Backing::root);
      CHECK(region->end() >= (block + 1) * block_pages);
    }
    const auto image = server.acquire(made->snapshot, "group");
    CHECK(Clone(server, image).sees(made->memory));
    REQUIRE(eventually([&] { return image->complete(); }));
    // Waits for the janitor, which makes the huge pages.
    server.drop_unused();
    CHECK(Clone(server, image, Clone::Start::unregistered).sees(made->memory));
  }
}

}  // namespace
}  // namespace forkd::test
