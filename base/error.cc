#include "base/error.h"

#include <system_error>

namespace forkd {

void fail_errno(int number, std::string_view operation) {
  const bool exhausted = number == ENOMEM || number == ENOSPC || number == EDQUOT || number == EFBIG ||
                         number == EMFILE || number == ENFILE || number == ETOOMANYREFS;
  fail(exhausted ? ErrorCode::exhausted : ErrorCode::internal, "cannot ", operation, ": ",
       std::generic_category().message(number));
}

}  // namespace forkd
