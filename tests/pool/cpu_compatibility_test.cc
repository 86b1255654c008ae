#include "pool/cpu_compatibility.h"

#include <catch2/catch.hpp>

namespace forkd::test {
namespace {

proto::CpuidLeaf& add_leaf(proto::CpuModel& model, uint32_t function, uint32_t index = 0) {
  proto::CpuidLeaf& leaf = *model.add_cpuid();
  leaf.set_function(function);
  leaf.set_index(index);
  return leaf;
}

struct Cpus {
  std::string mismatch(bool tsc_scaling = false) const {
    return pool::cpu_mismatch(saved, host, tsc_scaling).value_or("none");
  }

  proto::CpuModel saved, host;
};

TEST_CASE_METHOD(Cpus, "a host may have more features than the snapshot, and each that it lacks is named") {
  add_leaf(saved, 7).set_ebx(1 << 5);
  add_leaf(host, 7).set_ebx(1 << 5 | 1 << 16);
  CHECK(mismatch() == "none");
  std::swap(saved, host);
  add_leaf(saved, 7, 1).set_eax(1 << 4);
  CHECK(mismatch() == "this host's CPU lacks CPUID 7.0:EBX bit 16, CPUID 7.1:EAX bit 4");
}

TEST_CASE_METHOD(Cpus, "another TSC rate is named, unless it is within tolerance or can be scaled") {
  host.set_tsc_khz(2'000'000);
  for (const uint32_t khz : {1'999'500, 2'000'500}) {
    saved.set_tsc_khz(khz);
    CHECK(mismatch() == "none");
  }
  for (const uint32_t khz : {1'999'499, 2'000'501}) {
    saved.set_tsc_khz(khz);
    CHECK_THAT(mismatch(), Catch::Contains(std::to_string(khz) + " kHz") && Catch::Contains("2000000 kHz"));
    CHECK(mismatch(true) == "none");
  }
}

TEST_CASE_METHOD(Cpus, "fewer physical address bits and another vendor are named") {
  add_leaf(saved, 0x80000008).set_eax(46);
  add_leaf(host, 0x80000008).set_eax(39);
  CHECK(mismatch() == "it needs 46 physical address bits, and this host has 39");
  add_leaf(saved, 0).set_ebx(0x756e6547);
  add_leaf(host, 0).set_ebx(0x68747541);
  CHECK_THAT(mismatch(), Catch::Contains("made on a Genu") && Catch::Contains("this one is Auth"));
}

}  // namespace
}  // namespace forkd::test
