#include "tests/recipes/cpu_feature.h"

#include "snapshot/format/message_file.h"
#include "snapshot/store/record.h"

namespace forkd::test {

void require_unknown_cpu_feature(const std::string& manifest_path) {
  constexpr uint32_t reserved_bit = 1 << 16;
  auto manifest = snapshot::read_message_file<proto::Manifest>(manifest_path, snapshot::manifest_file, "");
  for (proto::CpuidLeaf& leaf : *manifest.mutable_description()->mutable_shape()->mutable_cpu()->mutable_cpuid()) {
    if (leaf.function() == 1) leaf.set_ecx(leaf.ecx() | reserved_bit);
  }
  snapshot::write_checked_file(manifest_path, snapshot::manifest_file, manifest.SerializeAsString());
}

}  // namespace forkd::test
