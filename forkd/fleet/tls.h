#pragma once

#include <span>
#include <string>

#include "base/async/task.h"
#include "base/fd.h"
#include "base/frame.h"
#include "forkd/fleet/settings.h"

namespace forkd::fleet {

constexpr uint32_t fleet_protocol_version = 1;
// A peer that has been silent for so long counts as gone.
constexpr std::chrono::seconds silence_limit{10};

enum class Role : uint8_t { node, gateway };

// Our certificate, and what we demand of the peer's: the fleet's authority, and the name of the other role. So the key
// of a node that was broken into commands no other node.
class TlsIdentity {
 public:
  TlsIdentity(Role role, const Settings& settings);
  ~TlsIdentity();

 private:
  friend class TlsStream;
  struct Context;
  std::unique_ptr<Context> context_;
};

// A TLS connection for one reading and one writing task. Each failure is ErrorCode::unavailable.
class TlsStream {
 public:
  TlsStream(const Executor& executor, const TlsIdentity& identity);
  ~TlsStream();

  // `address` is IP:PORT.
  Task<> connect(std::string address);
  Task<> accept(Fd socket);

  // The view lasts until the next read.
  Task<std::string_view> read_frame();
  // Returns a frame that has arrived already, if there is one.
  std::optional<std::string_view> take_frame() { return decoder_.next(); }
  // Frees the memory that large frames have needed.
  void shrink_buffer();
  Task<> write(std::string_view bytes);
  Task<> write_frame(std::string payload);

  // Whether either end has closed the stream. It is for when no read is under way that would show that.
  bool is_closed();
  // Fails the reads and writes that wait, and all later ones.
  void cut();
  // Cuts the stream then, unless this is called again first.
  void cut_at(Clock::time_point deadline);

 private:
  Task<> handshake(bool as_server);

  struct State;
  std::shared_ptr<State> state_;
  FrameDecoder decoder_;
};

}  // namespace forkd::fleet
