#include "snapshot/store/mailbox.h"

#include <sys/eventfd.h>

#include "base/error.h"

namespace forkd::snapshot {

Mailbox::Mailbox() : event_(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {}

void Mailbox::wake() const {
  ::eventfd_write(event_.get(), 1);
}

bool Mailbox::post(Letter letter) {
  {
    const auto contents = contents_.lock();
    if (contents->closed) return false;
    contents->letters.push_back(std::move(letter));
  }
  wake();
  return true;
}

std::vector<Mailbox::Letter> Mailbox::take() {
  // In this order, a letter that arrives in between leaves the descriptor readable.
  eventfd_t count = 0;
  ::eventfd_read(event_.get(), &count);
  return std::exchange(contents_.lock()->letters, {});
}

void Mailbox::close() {
  contents_.lock()->closed = true;
  wake();
}

}  // namespace forkd::snapshot
