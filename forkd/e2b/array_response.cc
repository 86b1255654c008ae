#include "forkd/e2b/array_response.h"

namespace forkd::e2b {

void ArrayResponse::add(std::string_view json_element) {
  if (!std::exchange(empty_, false)) unsent_ += ',';
  unsent_ += json_element;
}

bool ArrayResponse::full() const {
  // A page of a hundred ordinary sandboxes fits.
  constexpr size_t piece_bytes = 128 * kib;
  return unsent_.size() >= piece_bytes;
}

Task<> ArrayResponse::flush() {
  if (!exchange_.begun()) {
    add_field("Content-Type", "application/json");
    co_await exchange_.begin(status_, fields_);
  }
  co_await exchange_.write(unsent_);
  unsent_.clear();
}

Task<> ArrayResponse::finish() {
  unsent_ += ']';
  if (!exchange_.begun()) co_return co_await exchange_.respond(status_, unsent_, fields_);
  co_await flush();
  co_await exchange_.end();
}

}  // namespace forkd::e2b
