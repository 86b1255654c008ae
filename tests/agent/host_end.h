#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/fd.h"
#include "proto/agent.pb.h"
#include "proto/wire_limits.h"

namespace forkd::test {

// All that has arrived on one stream.
struct Call {
  uint64_t stream = 0;
  std::optional<uint32_t> pid;
  std::string output;
  std::string errors;
  std::optional<proto::Exit> exit;
  std::optional<proto::Error> error;
  bool is_file_call = false;
  std::vector<proto::FileInfo> entries;  // Their contents are in `output`.
  std::vector<proto::FileChange> changes;
  proto::CommandList commands;
  bool done = false;
  bool ended = false;

  size_t input_window = stream_window_bytes;
  size_t unpaid_bytes = 0;
  bool stalled = false;  // Gives no credit.
};

// Plays the daemon. Throws if the agent breaks the protocol or falls silent.
class HostEnd {
 public:
  // Waits for Hello.
  explicit HostEnd(Fd socket);

  int socket() const { return socket_.get(); }

  Call& open(proto::HostMessage request);
  Call& start(const proto::Command& command);
  Call& finish(Call& call);
  Call& run(const proto::Command& command) { return finish(start(command)); }

  void send(const Call& call, proto::HostMessage message);
  // Waits for credit as needed.
  void send_input(Call& call, std::string_view bytes, bool end);
  void resume(Call& call);
  void cancel(const Call& call);
  proto::CommandList list_commands(uint32_t after_pid = 0);

  void wait_until(const std::function<bool()>& condition);
  void wait_for_output(const Call& call, std::string_view text);

  std::vector<proto::CommandEnded> announced_ends;

 private:
  proto::GuestMessage receive();
  void take_message();

  Fd socket_;
  std::string buffer_;
  std::map<uint64_t, Call> calls_;
};

proto::Command shell(std::string_view script);

}  // namespace forkd::test
