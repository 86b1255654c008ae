#include "emulated-host/relay.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace forkd::emulated {
namespace {

// Each ready channel sends this much a turn, and none is read while the link is this far behind. A short request
// therefore never queues behind much of another client's upload.
constexpr size_t turn_bytes = 64 * kib;

int milliseconds_until(std::optional<Relay::Clock::time_point> deadline) {
  if (!deadline) return -1;
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(*deadline - Relay::Clock::now());
  return static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT32_MAX));
}

}  // namespace

Relay::Relay(Fd link, Options options)
    : link_(std::move(link)), options_(std::move(options)), read_buffer_(turn_bytes) {}

void Relay::attach_source(uint32_t number, Fd source) {
  add(number, std::move(source), /*reading=*/true, /*writing=*/false);
}

void Relay::attach_sink(uint32_t number, Fd sink) {
  add(number, std::move(sink), /*reading=*/false, /*writing=*/true);
}

void Relay::open(Fd socket) {
  // Numbers wrap around, so they must step over those in use.
  uint32_t number = 0;
  do {
    number = (next_connection_++ & ~inner_bit) | (options_.inner ? inner_bit : 0);
  } while (number < first_connection || channels_.contains(number));
  add(number, std::move(socket), /*reading=*/true, /*writing=*/true);
  channels_[number].patient = options_.inner;
  link_.send({MessageType::open, number});
}

void Relay::notify(Notice notice, uint64_t value) {
  link_.send({MessageType::notice, static_cast<uint32_t>(notice), value});
}

void Relay::add(uint32_t number, Fd fd, bool reading, bool writing) {
  set_nonblocking(fd.get());
  channels_[number] = {.fd = std::move(fd), .reading = reading, .writing = writing};
}

void Relay::step(std::span<pollfd> others, std::optional<Clock::time_point> deadline) {
  link_.flush();
  std::vector<pollfd> watched;
  for (const auto& [number, channel] : channels_) {
    watched.push_back(interest_of(channel));
    if (const auto time = abandon_time(channel)) deadline = std::min(*time, deadline.value_or(*time));
  }
  watched.insert(watched.end(), others.begin(), others.end());
  watched.push_back({link_.fd(), static_cast<short>(link_.unsent_bytes() > 0 ? POLLIN | POLLOUT : POLLIN)});
  check(retry_interrupted([&] { return ::poll(watched.data(), watched.size(), milliseconds_until(deadline)); }),
        "wait for the relay's descriptors");

  auto result = watched.begin();
  for (auto& [number, channel] : channels_) {
    const pollfd& polled = *result++;
    const bool hung_up = (polled.revents & (POLLHUP | POLLERR)) != 0;
    if (hung_up) refuse(number, channel);
    if ((polled.events & POLLIN) != 0 && (hung_up || (polled.revents & POLLIN) != 0)) read_from(number, channel);
  }
  for (pollfd& other : others) other.revents = (result++)->revents;
  if ((result->revents & ~POLLOUT) != 0) link_.receive([this](const Message& message) { handle(message); });

  for (auto& [number, channel] : channels_) {
    if (!link_open()) {
      channel.reading = false;
      channel.sender_ended = true;
    }
    deliver(number, channel);
  }
  std::erase_if(channels_, [](const auto& entry) { return !entry.second.reading && !entry.second.writing; });
  link_.flush();
}

void Relay::finish(Clock::duration patience) {
  const auto deadline = Clock::now() + patience;
  while (!channels_.empty() && channels_.begin()->first < first_connection) step();
  while (!channels_.empty() && Clock::now() < deadline) step({}, deadline);
}

pollfd Relay::interest_of(const Channel& channel) const {
  const bool can_send = channel.reading && channel.credit > 0 && link_.unsent_bytes() < turn_bytes;
  // poll() reports a hang-up unasked. That is wanted until it has been seen once, and would spin afterwards.
  if (!can_send && !channel.writing) return {.fd = -1};
  return {channel.fd.get(), static_cast<short>((can_send ? POLLIN : 0) | (channel.undelivered.empty() ? 0 : POLLOUT))};
}

std::optional<Relay::Clock::time_point> Relay::abandon_time(const Channel& channel) const {
  if (channel.patient) return std::nullopt;
  if (!options_.abandon_after || !channel.peer_departed || channel.undelivered.empty()) return std::nullopt;
  return channel.last_progress + *options_.abandon_after;
}

void Relay::read_from(uint32_t number, Channel& channel) {
  const ssize_t count = ::read(channel.fd.get(), read_buffer_.data(), std::min(read_buffer_.size(), channel.credit));
  if (count > 0) {
    channel.credit -= static_cast<size_t>(count);
    link_.send({MessageType::data, number, 0, {read_buffer_.data(), static_cast<size_t>(count)}});
  } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
    channel.reading = false;
    link_.send({MessageType::end, number});
  }
}

void Relay::deliver(uint32_t number, Channel& channel) {
  if (!channel.writing) return;
  const size_t before = channel.undelivered.size();
  if (!channel.undelivered.write_to(channel.fd.get())) return refuse(number, channel);

  if (const size_t delivered = before - channel.undelivered.size(); delivered > 0) {
    channel.uncredited += delivered;
    // Reading the clock is slow under emulation, and only a departed peer's progress matters.
    if (channel.peer_departed) channel.last_progress = Clock::now();
  }
  if (channel.uncredited >= window_bytes / 4) {
    link_.send({MessageType::credit, number, std::exchange(channel.uncredited, 0)});
  }
  if (channel.undelivered.empty() && channel.sender_ended) {
    channel.writing = false;
    // This fails on a pipe, whose channel is now done and about to be closed.
    ::shutdown(channel.fd.get(), SHUT_WR);
  }
  if (const auto time = abandon_time(channel); time && *time <= Clock::now()) refuse(number, channel);
}

void Relay::refuse(uint32_t number, Channel& channel) {
  if (!channel.writing) return;
  channel.writing = false;
  channel.undelivered = {};
  link_.send({MessageType::refuse, number});
}

void Relay::connect(uint32_t number) {
  if (!options_.connect || number < first_connection || channels_.contains(number)) {
    fail(ErrorCode::damaged, "the relay received a connection that it cannot take");
  }
  try {
    add(number, options_.connect(), /*reading=*/true, /*writing=*/true);
  } catch (const Error&) {
    link_.send({MessageType::refuse, number});
    link_.send({MessageType::end, number});
  }
}

void Relay::handle(const Message& message) {
  if (message.type == MessageType::open) return connect(message.subject);
  if (message.type == MessageType::notice) {
    if (options_.on_notice) options_.on_notice(static_cast<Notice>(message.subject), message.value);
    return;
  }

  // A message can cross the one that closed its channel.
  const auto found = channels_.find(message.subject);
  if (found == channels_.end()) return;
  Channel& channel = found->second;
  switch (message.type) {
    case MessageType::data:
      if (channel.undelivered.size() + channel.uncredited + message.payload.size() > window_bytes) {
        fail(ErrorCode::damaged, "the relay received more data than it gave credit for");
      }
      if (channel.writing) channel.undelivered.append(message.payload);
      break;
    case MessageType::end:
      channel.sender_ended = true;
      break;
    case MessageType::credit:
      if (message.value > window_bytes - channel.credit) {
        fail(ErrorCode::damaged, "the relay received credit for data that it never sent");
      }
      channel.credit += message.value;
      break;
    case MessageType::refuse:
      channel.reading = false;
      channel.peer_departed = true;
      channel.last_progress = Clock::now();
      // The writer at this end then gets EPIPE, as it would with no relay between them.
      ::shutdown(channel.fd.get(), SHUT_RD);
      break;
    default:
      fail(ErrorCode::damaged, "the relay received a message of an unknown type");
  }
}

}  // namespace forkd::emulated
