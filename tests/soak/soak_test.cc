#include <catch2/catch.hpp>

#include "base/child.h"
#include "base/install_paths.h"
#include "base/random.h"
#include "base/units.h"
#include "emulated-host/kvm_check.h"
#include "tests/soak/stage.h"

namespace forkd::test {
namespace {

Plan overridden(Plan plan) {
  plan.seed = static_cast<uint32_t>(random_u64());
  for (const auto& [name, value] : {std::pair("SANDBOXES", &plan.sandboxes),
                                    {"CLIENTS", &plan.clients},
                                    {"KILLS", &plan.kills},
                                    {"STOPS", &plan.stops},
                                    {"SHORTAGES", &plan.shortages},
                                    {"FILLS", &plan.fills},
                                    {"STALLS", &plan.stalls},
                                    {"SEED", &plan.seed}}) {
    if (const char* text = std::getenv(cat("FORKD_SOAK_", name).c_str())) *value = std::stoull(text);
  }
  REQUIRE(plan.clients > 0);
  return plan;
}

TEST_CASE("A short soak loses nothing and leaves nothing") {
  soak(probe_guests(), overridden({.sandboxes = 400,
                                   .clients = 8,
                                   .kills = 8,
                                   .stops = 2,
                                   .shortages = 1,
                                   .fills = 3,
                                   .stalls = 3,
                                   .disk_bytes = 256 * mib}));
}

TEST_CASE("A soak of 100,000 probe sandboxes loses nothing and leaves nothing", "[.long][probe]") {
  soak(probe_guests(), overridden({.sandboxes = 100'000,
                                   .clients = 32,
                                   .kills = 100,
                                   .stops = 20,
                                   .shortages = 10,
                                   .fills = 30,
                                   .stalls = 30,
                                   .disk_bytes = 512 * mib}));
}

TEST_CASE("A soak of 300 Linux sandboxes loses nothing and leaves nothing", "[.long][linux]") {
  if (!emulated::check_kvm().runs_linux) {
    // The whole case moves there, and not just the daemon: so VMs outlive that, and can be counted and killed.
    REQUIRE(Child({sibling_program("forkd-emulated-host"), sibling_program("soak_test"), "[linux]"}, {}).wait() == 0);
    return;
  }
  soak(linux_guests(), overridden({.sandboxes = 300,
                                   .clients = 4,
                                   .kills = 40,
                                   .stops = 4,
                                   .shortages = 2,
                                   .fills = 6,
                                   .stalls = 6,
                                   .sandboxes_per_client = 2,
                                   .creation_weight = 10,
                                   .parked = 1,
                                   .unread_replies = 200,
                                   .disk_bytes = 2 * gib}));
}

}  // namespace
}  // namespace forkd::test
