#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "base/fd.h"
#include "base/frame.h"

namespace forkd::emulated {

// Bytes that wait for a non-blocking descriptor to take them.
class Backlog {
 public:
  void append(std::string_view bytes) { bytes_ += bytes; }
  size_t size() const { return bytes_.size() - written_; }
  bool empty() const { return size() == 0; }

  // Writes what fits. Returns false if the descriptor will never take any more.
  bool write_to(int fd);

 private:
  std::string bytes_;
  size_t written_ = 0;
};

enum class MessageType : uint32_t {
  // About one channel, whose number is the subject.
  open,    // A client has connected.
  data,    // The payload continues the stream.
  end,     // The sender has no more data.
  credit,  // The sender has delivered `value` bytes, so as many more may follow.
  refuse,  // The sender can deliver no more data.
  // Not about a channel. The subject is a Notice.
  notice,
};

struct Message {
  MessageType type;
  uint32_t subject = 0;
  uint64_t value = 0;
  std::string_view payload;
};

// Messages over one byte stream, without ever blocking.
class Link {
 public:
  explicit Link(Fd stream);

  // Negative once the other side has gone. From then on, what is sent is dropped.
  int fd() const { return stream_.get(); }
  size_t unsent_bytes() const { return unsent_.size(); }

  // Only queues the message.
  void send(const Message& message);
  void flush();
  // Handles what has arrived, or a fair share of it.
  void receive(const std::function<void(const Message&)>& handle);

 private:
  Fd stream_;
  Backlog unsent_;
  FrameDecoder decoder_;
};

}  // namespace forkd::emulated
