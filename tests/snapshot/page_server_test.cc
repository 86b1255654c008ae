#include <linux/mman.h>
#include <sys/mman.h>

#include <catch2/catch.hpp>
#include <cstring>
#include <filesystem>
#include <list>

#include "base/mapping.h"
#include "proto/wire_limits.h"
#include "snapshot/store/cache.h"
#include "tests/snapshot/clone.h"
#include "tests/support/skip.h"

namespace forkd::test {

using namespace snapshot;

namespace {

constexpr uint32_t guest_pages = 4096;

// Stored pages with small holes among them, and a large hole at the end.
Seeds guest_memory() {
  return run_of(0, 1000, 1) + run_of(1000, 500, 2) + run_of(1500, 200, 3, 3);
}

// Runs the test case twice: with io_uring, and with plain reads.
PageServerOptions reading_each_way(PageServerOptions options) {
  options.use_io_uring = GENERATE(true, false);
  return options;
}

constexpr const char* group = "ours";

struct Served {
  explicit Served(const PageServerOptions& options) : server(reading_each_way(options)) {}
  explicit Served(Prefetch prefetch) : Served({.prefetch = prefetch}) {}

  TempDir state;
  Store store{state.path()};
  Made root = make_root(store, guest_memory(), {}, guest_pages);
  PageServer server;
};

std::optional<Error> load(const MemoryImage& image) {
  const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
  image.when_complete([outcome](const std::exception_ptr& error) { outcome->set_value(error); });
  const std::exception_ptr error = outcome->get_future().get();
  return error ? error_of([&] { std::rethrow_exception(error); }) : std::nullopt;
}

uint64_t stored_bytes(const Made& made) {
  return made.memory.size() * page_bytes;
}

// Huge pages in shared memory round a cache up, if the host has them on.
constexpr uint64_t huge_page_slack = 2 * mib;

}  // namespace

TEST_CASE("a clone sees its snapshot under each policy and each way of reading") {
  const Prefetch prefetch = GENERATE(Prefetch::eager, Prefetch::working_set, Prefetch::on_demand);
  Served served(prefetch);
  const bool use_io_uring = served.server.options().use_io_uring;
  if (use_io_uring && !served.server.io_uring_problem().empty()) {
    test::report_skip("io_uring is not tested: " + served.server.io_uring_problem());
  }
  if (!use_io_uring) CHECK_FALSE(served.server.io_uring_problem().empty());
  const Made child = make_child(served.store, make_child(served.store, served.root, run_of(10, 30, 5, 7)),
                                run_of(500, 300, 0) + run_of(3000, 20, 4) + run_of(17, 1, 0));
  for (const Made& made : {child, served.root}) {
    const auto image = served.server.acquire(made.snapshot, group);
    Clone clone(served.server, image);
    CHECK(clone.sees(made.memory));
    CHECK(clone.private_pages(0, guest_pages) == 0);
  }
}

TEST_CASE("clones that fault together share one read of each chunk and one copy, but not their writes") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  std::list<Clone> clones;
  for (int i = 0; i < 10; ++i) clones.emplace_back(served.server, image);
  clones.front().scribble(3000, 1);
  clones.front().scribble(1501, 3);
  for (Clone& clone : clones) clone.begin_reading(0, 1500);
  for (Clone& clone : clones) CHECK(clone.has_read(served.root.memory, 0, 1500));
  CHECK(clones.back().sees(served.root.memory));
  CHECK_FALSE(clones.front().sees(served.root.memory));
  CHECK(clones.front().private_pages(0, 2000) == 3);

  const PageServerStatistics statistics = served.server.statistics();
  CHECK(statistics.chunks_read == served.root.snapshot->index(Space::memory).chunks.size());
  CHECK(statistics.cache_bytes >= stored_bytes(served.root));
  CHECK(statistics.cache_bytes < 2 * stored_bytes(served.root));
}

TEST_CASE("on demand, a lone fault reads one chunk and a sequential run reads ahead") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  Clone clone(served.server, image);
  CHECK(clone.sees(served.root.memory, 160, 1));
  CHECK(served.server.statistics().chunks_read == 1);
  CHECK(clone.sees(served.root.memory, 176, 1));
  // A window of two chunks, and as many beyond it.
  CHECK(eventually([&] { return served.server.statistics().chunks_read == 5; }));
  CHECK_FALSE(image->complete());
}

TEST_CASE("pages of zeros that someone planted in a cache by touching its holes are never served") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  Clone clone(served.server, image);
  CHECK(clone.sees(served.root.memory, 0, 1));
  const Mapping stray = map_for_reading(image->files()[0]);
  CHECK(is_zero(stray.bytes().subspan(100 * page_bytes, 1000 * page_bytes)));
  CHECK(clone.sees(served.root.memory));
}

TEST_CASE("the zeros of a huge page that is only partly filled are never served") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  // This clone must end first: Linux collapses no holes that a userfaultfd watches.
  CHECK(Clone(served.server, image).sees(served.root.memory, 0, 1));
  {
    const Mapping room(4 * mib, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    std::byte* const aligned = room.bytes().data() + (-reinterpret_cast<uintptr_t>(room.bytes().data()) % (2 * mib));
    REQUIRE(::mmap(aligned, 2 * mib, PROT_READ, MAP_SHARED | MAP_FIXED, image->files()[0], 0) == aligned);
    if (::madvise(aligned, 2 * mib, MADV_COLLAPSE) == 0) {
      CHECK(served.server.statistics().cache_bytes >= 2 * mib);
    } else {
      const int number = errno;
      test::report_skip(std::string("no huge page is tested: ") + std::strerror(number));
    }
  }
  CHECK(Clone(served.server, image).sees(served.root.memory));
}

TEST_CASE("a clone that discards pages while the cache fills is served again") {
  Served served(Prefetch::on_demand);
  Clone clone(served.server, served.server.acquire(served.root.snapshot, group));
  clone.scribble(5, 40);
  clone.discard(10, 1000);
  CHECK(clone.sees(served.root.memory, 10, 1000));
  CHECK_FALSE(clone.sees(served.root.memory, 9, 1));
}

TEST_CASE("the working set is mapped into a clone after its first fault") {
  Served served(Prefetch::working_set);
  proto::SnapshotDescription description = describe(guest_pages);
  proto::WorkingSet& set = *description.mutable_working_set();
  add_run(*set.mutable_fork_reads(), 100, 300);
  add_run(*set.mutable_fork_writes(), 350, 100);
  add_run(*set.mutable_warm_up_pages(), guest_pages - 10, UINT32_MAX);
  add_run(*set.mutable_warm_up_pages(), 1490, 100);
  const auto packed = SnapshotWriter::repack(served.store, served.root.snapshot, description);
  // This keeps the image from ever being complete, so that the clone stays in the server's hands.
  flip_page(served.state, *packed, 900);

  Clone clone(served.server, served.server.acquire(packed, group));
  CHECK(clone.sees(served.root.memory, 200, 1));
  CHECK(eventually([&] { return clone.mapped_pages(100, 350) + clone.mapped_pages(1490, 100) == 450; }));
  CHECK(clone.sees(served.root.memory, 100, 350));
  CHECK(clone.sees(served.root.memory, 1490, 100));
  CHECK(served.server.statistics().faults == 1);
}

TEST_CASE("an image completes in the background, after which clones need no server") {
  Served served(Prefetch::working_set);
  const auto image = served.server.acquire(served.root.snapshot, group);
  REQUIRE(eventually([&] { return image->complete(); }));
  Clone unregistered(served.server, image, Clone::Start::unregistered);
  CHECK(unregistered.sees(served.root.memory));
  CHECK(served.server.statistics().faults == 0);
  CHECK_THROWS_AS(write_at(image->files()[0], bytes_of("x"), 0, "the cache"), Error);
}

TEST_CASE("completion lets go of clones, and of one that registers late at its first fault") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  Clone early(served.server, image);
  Clone late(served.server, image, Clone::Start::unregistered);
  CHECK(early.is_registered());
  CHECK_FALSE(load(*image).has_value());
  CHECK(image->complete());
  CHECK_FALSE(early.is_registered());

  late.register_regions();
  CHECK(late.sees(served.root.memory));
  CHECK(early.sees(served.root.memory));
  CHECK_FALSE(late.is_registered());
  CHECK(eventually([&] { return served.server.statistics().faults == 1; }));
}

TEST_CASE("a damaged chunk fails the clones that need it and no others") {
  Served served(Prefetch::working_set);
  const std::string layer = data_path(served.state, served.root.snapshot->id() + ".memory-layer");
  constexpr uint32_t bad_page = 2097;
  const bool cut = GENERATE(false, true);
  if (cut) {
    std::filesystem::resize_file(layer, std::filesystem::file_size(layer) - 1);
  } else {
    flip_page(served.state, *served.root.snapshot, bad_page);
  }
  const auto image = served.server.acquire(served.root.snapshot, group);
  Clone unlucky(served.server, image);
  Clone lucky(served.server, image);

  unlucky.begin_reading(bad_page, 1);
  const Error error = unlucky.failure();
  CHECK(error.code() == ErrorCode::damaged);
  CHECK_THAT(error.what(),
             Catch::Contains(served.root.snapshot->id()) && Catch::Contains(cut ? "cut short" : "checksum"));
  CHECK(lucky.sees(served.root.memory, 0, 2000));
  CHECK(load(*image).value_or(Error(ErrorCode::internal, "")).code() == ErrorCode::damaged);
  CHECK_FALSE(image->complete());
  CHECK(unlucky.waits_for_a_page());

  if (!cut) {
    flip_page(served.state, *served.root.snapshot, bad_page);
    CHECK(lucky.sees(served.root.memory));
    CHECK_FALSE(load(*image).has_value());
  }
}

TEST_CASE("a fault outside the guest's memory, or a descriptor that is no userfaultfd, fails only that VM") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  Clone stray(served.server, image);
  stray.register_beyond();
  stray.begin_reading(guest_pages, 1);
  CHECK(stray.failure().code() == ErrorCode::guest_failed);

  Pipe pipe = make_pipe();
  write_all(pipe.write_end.get(), bytes_of("not a fault"), "a pipe");
  std::promise<ErrorCode> failed;
  const Watch watch =
      served.server.watch(image, std::move(pipe.read_end), [&](const Error& error) { failed.set_value(error.code()); });
  CHECK(failed.get_future().get() == ErrorCode::guest_failed);

  CHECK(Clone(served.server, image).sees(served.root.memory));
}

TEST_CASE("clones that die in mid-fault leave the others served") {
  Served served(Prefetch::on_demand);
  const auto image = served.server.acquire(served.root.snapshot, group);
  for (uint32_t i = 0; i < 20; ++i) Clone(served.server, image).begin_reading(i * 100, 100);
  CHECK(Clone(served.server, image).sees(served.root.memory));
}

TEST_CASE("without its server a clone waits, and does not read zeros") {
  Served served(Prefetch::on_demand);
  auto server = std::make_unique<PageServer>(served.server.options());
  const auto image = server->acquire(served.root.snapshot, group);
  Clone clone(*server, image);
  server.reset();
  clone.begin_reading(0, 1);
  CHECK(eventually([&] { return clone.waits_for_a_page(); }));
  CHECK(load(*image).value_or(Error(ErrorCode::internal, "")).code() == ErrorCode::unavailable);
}

TEST_CASE("twenty branches of one root hold one copy of it") {
  Served served(Prefetch::working_set);
  std::vector<std::shared_ptr<MemoryImage>> images;
  for (uint32_t i = 0; i < 20; ++i) {
    // The changes lie far apart. A delta would copy a short run of the root's pages, to save a mapping.
    const Made branch = make_child(served.store, served.root, run_of(100 + i, 4, 10 + i, 100));
    images.push_back(served.server.acquire(branch.snapshot, group));
    CHECK(images.back()->files().size() == 2);
    CHECK(images.back()->files()[0] == images.front()->files()[0]);
    CHECK(Clone(served.server, images.back()).sees(branch.memory, 0, 1500));
    CHECK_FALSE(load(*images.back()).has_value());
  }
  CHECK(served.server.statistics().chunks_read == served.root.snapshot->index(Space::memory).chunks.size() + 20);
}

TEST_CASE("each sharing group has caches of its own, and is told what they will take") {
  Served served(Prefetch::on_demand);
  const Made child = make_child(served.store, served.root, run_of(100, 4, 10, 100));
  const uint64_t whole = served.server.uncached_bytes(*child.snapshot, group);
  const auto ours = served.server.acquire(child.snapshot, group);
  CHECK(served.server.uncached_bytes(*child.snapshot, group) == 0);
  CHECK(served.server.uncached_bytes(*child.snapshot, "theirs") == whole);
  CHECK(served.server.only_group_on(*served.root.snapshot) == group);

  const auto theirs = served.server.acquire(child.snapshot, "theirs");
  CHECK(served.server.statistics().caches == 4);
  CHECK(served.server.statistics().unfilled_cache_bytes == 2 * whole);
  CHECK(served.server.only_group_on(*child.snapshot) == no_group);
  CHECK(Clone(served.server, theirs).sees(child.memory, 0, 1500));
  CHECK(ours->caches()[0]->bytes() == 0);
  CHECK(ours->caches()[1]->bytes() == 0);
}

TEST_CASE("caches that are handed over never reach a second group") {
  Served served(Prefetch::on_demand);
  const Made child = make_child(served.store, served.root, run_of(100, 4, 10, 100));
  const auto unowned = served.server.acquire(child.snapshot, no_group);
  auto own = served.server.acquire(child.snapshot, group);
  SECTION("they replace a group's unused caches") {
    const auto own_caches = std::exchange(own, nullptr)->caches();
    // The server's thread holds a new image for a moment.
    REQUIRE(eventually([&] { return std::ranges::none_of(own_caches, &Cache::used); }));
    served.server.hand_over(*served.root.snapshot, group);
    CHECK(served.server.acquire(child.snapshot, group)->caches() == unowned->caches());
  }
  SECTION("they leave alone those that it uses") {
    served.server.hand_over(*served.root.snapshot, group);
    CHECK(served.server.acquire(served.root.snapshot, group)->caches()[0] == own->caches()[0]);
  }
  const auto next = served.server.acquire(child.snapshot, no_group);
  CHECK(next->caches()[0] != unowned->caches()[0]);
  CHECK(next->caches()[1] != unowned->caches()[1]);
}

TEST_CASE("a clone outlives the removal of its snapshot, and then cache and files go") {
  Served served(Prefetch::on_demand);
  served.store.tag(served.root.snapshot, "base");
  {
    Clone clone(served.server, served.server.acquire(served.root.snapshot, group));
    served.root.snapshot = nullptr;
    served.store.remove("base");
    served.server.drop_unused();
    CHECK(clone.sees(served.root.memory, 0, 1000));
    CHECK(served.server.statistics().caches == 1);
  }
  CHECK(eventually([&] { return served.server.statistics().caches == 0; }));
  CHECK(eventually([&] { return std::filesystem::is_empty(data_path(served.state, "")); }));
}

TEST_CASE("unused caches stay within the budget, and the least recently used goes first") {
  constexpr uint32_t pages = 2048;
  Served served({.cache_budget_bytes = (2 * pages * page_bytes) + huge_page_slack, .prefetch = Prefetch::on_demand});
  std::vector<SnapshotPtr> snapshots;
  snapshots.reserve(3);
  for (int i = 0; i < 3; ++i) snapshots.push_back(make_root(served.store, run_of(0, pages, 1), {}, pages).snapshot);
  for (const size_t i : {0, 1, 0, 2}) CHECK_FALSE(load(*served.server.acquire(snapshots[i], group)).has_value());

  CHECK(served.server.statistics().caches == 2);
  const auto held = served.server.acquire(snapshots[0], group);
  CHECK(held->complete());
  CHECK_FALSE(served.server.acquire(snapshots[1], group)->complete());
  served.server.drop_unused();
  CHECK(served.server.statistics().caches == 1);
  CHECK(served.server.acquire(snapshots[0], group) == held);
}

TEST_CASE("a snapshot that has only a disk has no image") {
  Served served(Prefetch::on_demand);
  const auto disk = SnapshotWriter(served.store, nullptr).finish(describe(0));
  CHECK(refuses(ErrorCode::invalid_argument, "only a disk", [&] { served.server.acquire(disk, group); }));
}

}  // namespace forkd::test
