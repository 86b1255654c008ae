#include "emulated-host/link.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "base/units.h"

namespace forkd::emulated {
namespace {

// Both ends are x86-64, so the fields are in that byte order.
struct MessageHeader {
  MessageType type;
  uint32_t subject;
  uint64_t value;
};

constexpr size_t max_bytes_per_receive = 256 * kib;

}  // namespace

bool Backlog::write_to(int fd) {
  while (!empty()) {
    const ssize_t count = retry_interrupted([&] { return ::write(fd, bytes_.data() + written_, size()); });
    if (count < 0 && errno != EAGAIN) return false;
    if (count <= 0) break;
    written_ += static_cast<size_t>(count);
  }
  // Waiting until half is spent keeps the cost of moving the rest in proportion to what was written.
  if (written_ >= size()) bytes_.erase(0, std::exchange(written_, 0));
  return true;
}

Link::Link(Fd stream) : stream_(std::move(stream)) {
  set_nonblocking(stream_.get());
}

void Link::send(const Message& message) {
  if (!stream_) return;
  const MessageHeader header{message.type, message.subject, message.value};
  // This is append_frame(), less a copy of the payload, which is dear under emulation.
  const uint32_t length = htonl(static_cast<uint32_t>(sizeof header + message.payload.size()));
  unsent_.append(text_of(std::as_bytes(std::span(&length, 1))));
  unsent_.append(text_of(std::as_bytes(std::span(&header, 1))));
  unsent_.append(message.payload);
}

void Link::flush() {
  // The stream stays open after a failure, so that receive() still gets the other side's last words.
  if (!unsent_.write_to(stream_.get())) unsent_ = {};
}

void Link::receive(const std::function<void(const Message&)>& handle) {
  for (size_t total = 0; total < max_bytes_per_receive;) {
    const std::span<char> space = decoder_.space();
    const ssize_t count = retry_interrupted([&] { return ::read(stream_.get(), space.data(), space.size()); });
    if (count < 0 && errno == EAGAIN) return;
    if (count <= 0) {
      stream_.reset();
      unsent_ = {};
      return;
    }
    decoder_.commit(static_cast<size_t>(count));
    total += static_cast<size_t>(count);

    while (const auto frame = decoder_.next()) {
      MessageHeader header{};
      if (frame->size() < sizeof header) fail(ErrorCode::damaged, "the relay received a message with no header");
      std::memcpy(&header, frame->data(), sizeof header);
      handle({header.type, header.subject, header.value, frame->substr(sizeof header)});
    }
  }
}

}  // namespace forkd::emulated
