#include "pool/core_guard.h"

#include <catch2/catch.hpp>

namespace forkd::pool {
namespace {

TEST_CASE("the kernel's reports tell which flaws leak between sibling threads") {
  const auto [flaw, report, leaks] = GENERATE(table<std::string, std::string, bool>({
      {"l1tf", "Not affected", false},
      {"l1tf", "Mitigation: PTE Inversion; VMX: conditional cache flushes, SMT vulnerable", true},
      {"l1tf", "Mitigation: PTE Inversion; VMX: vulnerable", true},
      {"l1tf", "Mitigation: PTE Inversion; VMX: EPT disabled", false},
      {"mds", "Mitigation: Clear CPU buffers; SMT Host state unknown", true},
      {"mds", "Mitigation: Clear CPU buffers; SMT mitigated", false},
      {"tsx_async_abort", "Mitigation: TSX disabled", false},
      {"tsx_async_abort", "Vulnerable", true},
      {"gather_data_sampling", "Vulnerable: No microcode", true},
      {"retbleed", "Mitigation: untrained return thunk; SMT vulnerable", true},
      {"spec_store_bypass", "Vulnerable", false},
  }));
  CAPTURE(flaw, report);
  CHECK(leaks_between_siblings(flaw, report) == leaks);
}

TEST_CASE("groups take turns only where siblings leak, the kernel cannot part them, and the operator has not agreed") {
  const std::vector<std::string> flaws{"mds"};
  CHECK(choose_core_rule({true, flaws, false}, false) == CoreRule::one_group_at_a_time);
  CHECK(choose_core_rule({false, flaws, false}, false) == CoreRule::no_siblings);
  CHECK(choose_core_rule({true, {}, false}, false) == CoreRule::shared);
  CHECK(choose_core_rule({true, flaws, true}, false) == CoreRule::own_cores);
  CHECK(choose_core_rule({true, {}, true}, false) == CoreRule::own_cores);
  CHECK(choose_core_rule({true, flaws, false}, true) == CoreRule::shared);
  CHECK(choose_core_rule({true, flaws, true}, true) == CoreRule::shared);
}

}  // namespace
}  // namespace forkd::pool
