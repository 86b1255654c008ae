// Container images and root file systems in tar archives, through to the finished disk. The harness works out the
// checksums of headers and the digests of blobs.
#include <tar.h>

#include <numeric>

#include "base/file.h"
#include "base/units.h"
#include "snapshot/image/digest.h"
#include "snapshot/image/source.h"
#include "tests/fuzz/script.h"
#include "tests/fuzz/target.h"
#include "tests/image/disk_inspector.h"

namespace forkd::fuzz {
namespace archive {
namespace {

// A member holds either `contents`, or members of its own, which make it a layer. In a name or in contents, $N stands
// for the SHA-256 of what the archive's member N holds, and #N for its size.
enum Kind : uint8_t { member = 1, name, type, link, contents, mode, owner, device, extension, offset, patch, padding };

constexpr size_t block_bytes = 512;

struct Field {
  size_t offset, bytes;
};
// POSIX's ustar header.
constexpr Field name_field{0, 100}, mode_field{100, 8}, uid_field{108, 8}, gid_field{116, 8}, size_field{124, 12},
    time_field{136, 12}, checksum_field{148, 8}, type_field{156, 1}, link_field{157, 100}, magic_field{257, 6},
    version_field{263, 2}, major_field{329, 8}, minor_field{337, 8};

std::string octal(uint64_t number, Field field) {
  std::string digits(field.bytes - 1, '0');
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit, number /= 8) *digit += number % 8;
  return digits;
}

std::string with_header(const Script& entry, std::string_view its_name, char its_type, const std::string& body) {
  std::string header(block_bytes, '\0');
  const auto put = [&](Field field, std::string_view text) { text.copy(&header[field.offset], field.bytes); };
  const auto put_number = [&](Field field, uint64_t number) { put(field, octal(number, field)); };
  put(name_field, its_name);
  put(type_field, {&its_type, 1});
  put(link_field, entry.bytes(link));
  put(magic_field, TMAGIC);
  put(version_field, TVERSION);
  put_number(mode_field, entry.number(mode).value_or(0755));
  put_number(size_field, body.size());
  for (const Field field : {uid_field, gid_field, time_field}) put_number(field, entry.number(owner).value_or(0));
  for (const Field field : {major_field, minor_field}) put_number(field, entry.number(device).value_or(0));
  const size_t at = entry.number(offset).value_or(0) % block_bytes;
  put({at, block_bytes - at}, entry.bytes(patch));
  put(checksum_field, std::string(checksum_field.bytes, ' '));
  put_number(checksum_field, std::accumulate(header.begin(), header.end(), 0U,
                                             [](unsigned sum, char byte) { return sum + static_cast<uint8_t>(byte); }));
  return header + body + std::string(-body.size() % block_bytes, '\0');
}

// An extension is KEY=VALUE, and the last gets the padding.
std::string pax_records(const Script& entry) {
  std::string records;
  const auto texts = entry.all(extension);
  for (const std::string_view& text : texts) {
    const size_t more = &text == &texts.back() ? entry.number(padding).value_or(0) % (2 * page_bytes) : 0;
    const std::string rest = cat(" ", text, std::string(more, 'p'), "\n");
    records += cat(rest.size() + cat(rest.size() + cat(rest.size()).size()).size(), rest);
  }
  return records;
}

std::string filled_in(std::string_view text, const std::vector<std::string>& bodies) {
  std::string out;
  for (size_t at = 0; at < text.size(); ++at) {
    const size_t number = at + 1 < text.size() ? text[at + 1] - '0' : bodies.size();
    if (number >= bodies.size() || (text[at] != '$' && text[at] != '#')) {
      out += text[at];
    } else if (text[at++] == '$') {
      out += image::digest_of(bodies[number]).substr(std::string_view("sha256:").size());
    } else {
      out += cat(bodies[number].size());
    }
  }
  return out;
}

std::string make_tar(const Script& script, bool is_layer) {
  std::string tar;
  std::vector<std::string> bodies;
  for (const std::string_view text : script.all(member)) {
    const Script entry(text);
    bodies.push_back(!is_layer && entry.number(member) ? make_tar(entry, true)
                                                       : filled_in(entry.bytes(contents), bodies));
    if (entry.number(extension)) tar += with_header(Script(""), "pax", 'x', pax_records(entry));
    const auto its_type = static_cast<char>(REGTYPE + entry.number(type).value_or(0) % 128);
    tar += with_header(entry, filled_in(entry.bytes(name), bodies), its_type, bodies.back());
  }
  return tar + std::string(2 * block_bytes, '\0');
}

void run(std::string_view input) {
  const Fd file = make_sealed_file("archive", make_tar(Script(input), false));
  Fd disk;
  const auto import = [&] {
    image::TreeWriter tree(4 * mib);
    image::import_source(cat("/proc/self/fd/", file.get()), tree);
    disk = std::move(tree).finish();
  };
  if (!succeeds({ErrorCode::invalid_argument, ErrorCode::damaged, ErrorCode::unsupported, ErrorCode::exhausted},
                import)) {
    return;
  }
  // e2fsck takes far longer than an import. It sees all disks of a replay, and a share of a fuzzer's.
  constexpr uint64_t first_disks = 100, one_in = 8;
  static uint64_t disks = 0;
  if (++disks <= first_disks || disks % one_in == 0) const test::DiskInspector checked(std::move(disk));
}

std::vector<std::string> seeds() {
  const auto entry = [](std::string_view path, char its_type, const std::string& more = "") {
    return step(member, step(name, path) + step(type, its_type - REGTYPE) + more);
  };
  const auto file = [&](std::string_view path, std::string_view text) {
    return entry(path, REGTYPE, step(contents, text));
  };
  const std::string lower =
      entry("a/", DIRTYPE, step(extension, "SCHILY.xattr.user.a=b") + step(padding, 200)) + file("a/f", "one") +
      entry("l", SYMTYPE, step(link, "../a")) + file("l/d/g", "two") + entry("h", LNKTYPE, step(link, "a/f")) +
      entry("null", CHRTYPE, step(device, 300) + step(owner, 70000)) + entry("pipe", FIFOTYPE, step(mode, 04700)) +
      entry("far", SYMTYPE, step(extension, "mtime=-1.5") + step(extension, "linkpath=/") + step(padding, 100));
  const std::string attributes =
      entry("holes", REGTYPE,
            step(contents, "ab") + step(extension, "GNU.sparse.size=90000") +
                step(extension, "GNU.sparse.map=0,1,80000,1")) +
      entry("acl", REGTYPE,
            step(extension, cat("SCHILY.xattr.system.posix_acl_access=",
                                std::string_view("\2\0\0\0\1\0\6\0\0\0\0\0\4\0\4\0\0\0\0\0\x20\0\4\0\0\0\0\0", 28))) +
                step(extension, "SCHILY.xattr.security.capability=x"));
  const std::string upper =
      file("a/new", "three") + file("a/.wh..wh..opq", "") + file(".wh.h", "") + file("far", "four");

  const std::string blobs =
      entry("blobs/sha256/$0", REGTYPE, lower) + entry("blobs/sha256/$1", REGTYPE, upper) +
      file("blobs/sha256/$2", R"({"os":"linux","architecture":"amd64","rootfs":{"diff_ids":["sha256:$0","sha256:$1"]},)"
                              R"("config":{"Env":["A=b"],"User":"u","WorkingDir":"l/w"}})");
  const std::string layout =
      file("blobs/sha256/$3", R"({"config":{"digest":"sha256:$2","size":#2},"layers":[{"digest":"sha256:$0",)"
                              R"("size":#0,"mediaType":"tar"},{"digest":"sha256:$1","size":#1}]})") +
      file("blobs/sha256/$4",
           R"({"manifests":[{"digest":"sha256:$3","platform":{"os":"linux","architecture":"amd64"}}]})") +
      file("index.json", R"({"manifests":[{"digest":"sha256:$4","annotations":{"io.containerd.image.name":"a:1"}}]})");
  const std::string docker =
      entry("$1/layer.tar", SYMTYPE, step(link, "../index.json")) +
      file("manifest.json",
           R"([{"Config":"blobs/sha256/$2","RepoTags":["a:1"],"Layers":["blobs/sha256/$0","blobs/sha256/$1"]}])");
  return {file("repositories", "held") + lower + upper, attributes, blobs + layout, blobs + docker};
}

}  // namespace
}  // namespace archive

const Target image_target{"image", archive::run, archive::seeds};

}  // namespace forkd::fuzz
