#include "tests/image/made_up_image.h"

#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "snapshot/image/source.h"

namespace forkd::test {
namespace {

std::string json_list(const std::vector<std::string>& items) {
  std::string list;
  for (const std::string& item : items) list += cat(list.empty() ? "" : ",", item);
  return cat("[", list, "]");
}

std::string file_digest(const MadeUpImage& image, const std::string& file) {
  const std::string line = image.shell(cat(image.algorithm, "sum ", file));
  return cat(image.algorithm, ":", line.substr(0, line.find(' ')));
}

}  // namespace

void MadeUpImage::add_layer(const std::string& script, const std::string& members, const std::string& compress) {
  shell(cat("rm -rf files; mkdir files; cd files; ", script, "\ntar -P --format=pax --no-recursion -cf ../layer ",
            members, "\ncd ..; (", compress, ") <layer >packed"));
  diff_ids.push_back(cat("\"", file_digest(*this, "layer"), "\""));
  layers.push_back(
      add_blob(read_file(work / "packed"), R"(,"mediaType":"application/vnd.oci.image.layer.v1.tar+gzip")"));
}

std::string MadeUpImage::add_manifest(const std::string& more) {
  config = add_blob(cat(R"({"os":"linux","architecture":")", architecture, R"(","config":)", settings,
                        R"(,"rootfs":{"type":"layers","diff_ids":)", json_list(diff_ids), "}}"),
                    R"(,"mediaType":"application/vnd.oci.image.config.v1+json")");
  return add_blob(cat(R"({"schemaVersion":2,"config":)", config, R"(,"layers":)", json_list(layers), "}"),
                  R"(,"mediaType":"application/vnd.oci.image.manifest.v1+json")" + more);
}

std::string MadeUpImage::add_blob(const std::string& bytes, const std::string& more) {
  replace_file(work / "blob", bytes);
  std::string descriptor = cat(R"({"digest":")", file_digest(*this, "blob"), R"(","size":)", bytes.size(), more, "}");
  shell(cat("mkdir -p layout/blobs/", algorithm, "; mv blob ", blob_path(descriptor)));
  return descriptor;
}

std::string MadeUpImage::write_index(const std::string& descriptors) {
  replace_file(layout() + "/oci-layout", R"({"imageLayoutVersion":"1.0.0"})");
  replace_file(layout() + "/index.json", index_of(descriptors));
  return layout();
}

std::string MadeUpImage::blob_path(const std::string& descriptor) const {
  return cat(layout(), "/blobs/", algorithm, "/", digest_in(descriptor).substr(algorithm.size() + 1));
}

std::string MadeUpImage::shell(const std::string& script) const {
  return shell_output(cat("exec 2>&1; cd ", work.path(), "; ", script));
}

std::string digest_in(const std::string& descriptor) {
  const size_t start = descriptor.find("sha");
  return descriptor.substr(start, descriptor.find('"', start) - start);
}

std::string index_of(const std::string& descriptors) {
  return cat(R"({"schemaVersion":2,"manifests":[)", descriptors, "]}");
}

std::string for_platform(const std::string& architecture, const std::string& variant) {
  return cat(R"(,"platform":{"os":")", architecture == "unknown" ? "unknown" : "linux", R"(","architecture":")",
             architecture, R"(","variant":")", variant, R"("})");
}

std::string named(const std::string& name) {
  return cat(R"(,"annotations":{"org.opencontainers.image.ref.name":")", name, R"("})");
}

DiskInspector imported_disk(const std::string& source) {
  image::TreeWriter tree(32 * mib);
  image::import_source(source, tree);
  return DiskInspector(std::move(tree).finish());
}

std::string names_in(const DiskInspector& disk, const std::string& folder) {
  return shell_output(cat("debugfs -R 'ls -p \"", folder, R"("' /dev/fd/3 2>/dev/null | cut -d/ -f6 |
      grep -vxE '\.{0,2}|lost\+found' | LC_ALL=C sort | paste -sd ' ' | tr -d '\n')"),
                      disk.fd());
}

}  // namespace forkd::test
