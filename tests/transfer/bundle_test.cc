#include <fcntl.h>

#include <catch2/catch.hpp>

#include "base/file.h"
#include "snapshot/transfer/archive.h"
#include "snapshot/transfer/incoming.h"
#include "snapshot/transfer/outgoing.h"
#include "tests/snapshot/contents.h"

namespace forkd::test {
namespace {

using transfer::IncomingSnapshot;

// A snapshot in transit, for a test to tamper with.
struct Parcel {
  explicit Parcel(const SnapshotPtr& stored) {
    const transfer::OutgoingSnapshot outgoing(stored);
    bundle = transfer::parse_bundle(outgoing.bundle());
    for (const auto& blob : transfer::list_blobs(bundle)) {
      std::string& bytes = blobs[blob.digest];
      while (bytes.size() < blob.bytes) bytes += outgoing.read(blob.digest, bytes.size());
    }
  }

  // With a digest that is right, as a hostile publisher would give it.
  void replace(proto::Blob& blob, const std::string& bytes) {
    blob.set_digest(image::digest_of(bytes));
    blob.set_bytes(bytes.size());
    blobs[blob.digest()] = bytes;
  }

  SnapshotPtr deliver(snapshot::Store& store, size_t piece_bytes = 1000) const {
    IncomingSnapshot incoming(store, transfer::parse_bundle(bundle.SerializeAsString()), "");
    std::string data;
    for (const auto& blob : incoming.missing()) data += blobs.at(blob.digest);
    for (size_t at = 0; at < data.size(); at += piece_bytes)
      incoming.receive(std::string_view(data).substr(at, piece_bytes));
    return incoming.finish();
  }

  proto::Bundle bundle;
  std::map<std::string, std::string> blobs;
};

struct TwoStores {
  TempDir first_state, second_state;
  snapshot::Store first{first_state.path()}, second{second_state.path()};
  Made root = make_root(first, run_of(0, 100, 1) + run_of(200, 40, 2), run_of(3, 50, 4));
  Made child = make_child(first, root, run_of(10, 20, 6) + run_of(200, 5, 0), run_of(40, 30, 7));
};

}  // namespace

TEST_CASE("A snapshot arrives whole however its data is cut, and outlives a restart") {
  TwoStores stores;
  const TempDir state;
  {
    snapshot::Store store(state.path());
    const SnapshotPtr arrived = Parcel(stores.child.snapshot).deliver(store, GENERATE(7, 48, 4096, 10 * mib));
    store.tag(arrived, "child");
  }
  snapshot::Store store(state.path());
  const SnapshotPtr child = store.resolve("child");
  store.verify("child");
  CHECK(holds(*child, stores.child.memory, stores.child.disk));
  CHECK(holds(*child->root(), stores.root.memory, stores.root.disk));
  CHECK(child->regions().size() == stores.child.snapshot->regions().size());
  CHECK(Parcel(stores.root.snapshot).deliver(store) == child->root());
  CHECK(Parcel(stores.child.snapshot).deliver(store) == child);
}

TEST_CASE("Equal layers of memory and disk, or of two generations, travel once") {
  TwoStores stores;
  const Made twins = make_root(stores.first, run_of(0, 20, 2), run_of(0, 20, 2));
  const Made again = make_child(stores.first, twins, run_of(0, 20, 2));
  const Parcel parcel(again.snapshot);
  CHECK(parcel.blobs.size() == 3);
  CHECK(holds(*parcel.deliver(stores.second), again.memory, again.disk));
}

TEST_CASE("A hostile bundle is refused before any data") {
  const TwoStores stores;
  const proto::Bundle good = Parcel(stores.child.snapshot).bundle;
  const auto is_refused = [&](std::string_view text, const std::function<void(proto::BundledSnapshot&)>& change) {
    return std::ranges::all_of(std::array{true, false}, [&](bool in_root) {
      proto::Bundle bundle = good;
      change(in_root ? *bundle.mutable_root() : *bundle.mutable_snapshot());
      return refuses(ErrorCode::damaged, text, [&] { transfer::parse_bundle(bundle.SerializeAsString()); });
    });
  };
  using Bundled = proto::BundledSnapshot;
  const auto layer = [](Bundled& it) { return it.mutable_memory()->mutable_layers(0)->mutable_blob(); };
  const auto shape = [](Bundled& it) { return it.mutable_description()->mutable_shape(); };
  CHECK(is_refused("no SHA-256", [&](Bundled& it) { layer(it)->set_digest("../../keys"); }));
  CHECK(is_refused("impossible size", [&](Bundled& it) { layer(it)->set_bytes(UINT64_MAX); }));
  CHECK(is_refused("impossible size", [&](Bundled& it) { layer(it)->set_bytes(0); }));
  CHECK(is_refused("two sizes", [&](Bundled& it) { layer(it)->set_bytes(100); }));
  CHECK(is_refused("impossible size", [](Bundled& it) { it.mutable_disk()->mutable_index()->set_bytes(mib); }));
  CHECK(is_refused("no SHA-256", [](Bundled& it) { it.clear_disk(); }));
  CHECK(is_refused("too many layers", [](Bundled& it) {
    while (it.disk().layers_size() <= 128) it.mutable_disk()->add_layers();
  }));
  CHECK(is_refused("impossible size", [&](Bundled& it) { shape(it)->set_memory_bytes(uint64_t{1} << 44); }));
  CHECK(is_refused("its root's", [&](Bundled& it) { shape(it)->set_memory_bytes(gib); }));
  CHECK(is_refused("no machine state", [](Bundled& it) { it.mutable_description()->clear_machine_state(); }));
  CHECK(is_refused("working set", [](Bundled& it) {
    add_run(*it.mutable_description()->mutable_working_set()->mutable_fork_writes(), UINT32_MAX, 2);
  }));
  CHECK(is_refused("ambiguous", [&](Bundled& it) { shape(it)->mutable_cpu()->add_cpuid()->set_index(5); }));
  CHECK(is_refused("too many CPUID", [&](Bundled& it) {
    for (uint32_t i = 0; i < 300; ++i) shape(it)->mutable_cpu()->add_cpuid()->set_function(i);
  }));

  proto::Bundle newer = good;
  newer.set_format_version(transfer::bundle_version + 1);
  CHECK(refuses(ErrorCode::unsupported, "upgrade forkd", [&] { transfer::parse_bundle(newer.SerializeAsString()); }));
}

TEST_CASE("Hostile indices and layers are refused although their digests are right, and leave nothing") {
  TwoStores stores;
  const Parcel good(stores.child.snapshot);
  using Chunks = std::vector<snapshot::ChunkEntry>;
  using Extents = std::vector<snapshot::Extent>;
  const auto is_refused = [&](std::string_view text, const Parcel& parcel) {
    return refuses(ErrorCode::damaged, text, [&] { parcel.deliver(stores.second); }) &&
           data_files(stores.second, stores.second_state).empty();
  };
  const auto with_index = [&](const std::function<void(snapshot::Index&, Chunks&, Extents&)>& change) {
    snapshot::Index index = stores.child.snapshot->index(Space::memory);
    Chunks chunks(index.chunks.begin(), index.chunks.end());
    Extents extents(index.extents.begin(), index.extents.end());
    index.snapshot_id = transfer::blank_id;
    change(index, chunks, extents);
    index.chunks = chunks;
    index.extents = extents;
    Parcel parcel = good;
    parcel.replace(*parcel.bundle.mutable_snapshot()->mutable_memory()->mutable_index(), encode_index(index));
    return parcel;
  };
  CHECK(is_refused("does not belong", with_index([](auto& index, auto&, auto&) { index.pages *= 2; })));
  CHECK(is_refused("does not belong", with_index([](auto& index, auto&, auto&) { ++index.layers; })));
  CHECK(is_refused("impossible chunk", with_index([](auto&, auto& chunks, auto&) { chunks[0].layer = 9; })));
  CHECK(is_refused("beyond its layer", with_index([](auto&, auto& chunks, auto&) { chunks.back().offset = gib; })));
  CHECK(is_refused("overlaps", with_index([](auto&, auto& chunks, auto&) { chunks[1] = chunks[0]; })));
  CHECK(is_refused("checksum", with_index([](auto&, auto& chunks, auto&) { ++chunks.back().hash; })));
  CHECK(is_refused("twice", with_index([](auto&, auto&, auto& extents) { extents.push_back({400, 0, 16, 0}); })));

  const auto with_layer_header = [&](const std::string& header) {
    Parcel parcel = good;
    proto::Blob& blob = *parcel.bundle.mutable_snapshot()->mutable_disk()->mutable_layers(1)->mutable_blob();
    parcel.replace(blob, header + parcel.blobs.at(blob.digest()).substr(header.size()));
    return parcel;
  };
  CHECK(is_refused("holds an ID", with_layer_header(snapshot::layer_header(stores.root.snapshot->id()))));
  CHECK(is_refused("does not start with", with_layer_header("other")));

  IncomingSnapshot incoming(stores.second, good.bundle, "");
  for (const auto& blob : incoming.missing()) incoming.receive(good.blobs.at(blob.digest));
  CHECK(refuses(ErrorCode::invalid_argument, "more data", [&] { incoming.receive("x"); }));
}

TEST_CASE("An export file of format version 1 is still read, and its blobs are still written") {
  const Fd file = open_file(FORKD_TRANSFER_TESTS "/fixtures/v1.tar", O_RDONLY);
  transfer::ArchiveReader archive(file.get(), "the fixture");
  CHECK(archive.name() == "fixture");
  const std::string bundle = transfer::fetch_bundle(archive, archive.manifest(), "the fixture");
  const TempDir state;
  snapshot::Store store(state.path());
  IncomingSnapshot incoming(store, transfer::parse_bundle(bundle), "");
  for (const auto& blob : transfer::describe_blobs(bundle)) incoming.receive(archive.fetch_whole(blob));
  const SnapshotPtr child = incoming.finish();
  CHECK(holds(*child->root(), run_of(0, 20, 1) + run_of(30000, 1, 2), run_of(0, 20, 3)));
  CHECK(holds(*child, run_of(0, 20, 1) + run_of(30000, 1, 2) + run_of(5, 2, 5), run_of(0, 20, 3) + run_of(19, 2, 7)));
  CHECK(child->description().build().recipe() == "from = \"nothing\"\n");
  CHECK(transfer::OutgoingSnapshot(child).bundle() == bundle);
}

}  // namespace forkd::test
