// tests/python/harness runs these cases, to see how CTest reports them.

#include "tests/support/skip.h"

TEST_CASE("skips") {
  forkd::test::report_skip("this machine has no sample device, for a reason that is too long for a line of Catch2");
}

TEST_CASE("fails") {
  FAIL("as it should");
}
