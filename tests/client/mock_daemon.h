#pragma once

#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/frame.h"
#include "base/locked.h"
#include "base/unix_socket.h"
#include "proto/api.pb.h"
#include "tests/support/temp_dir.h"

namespace forkd::test {

// Stands in for the daemon, for one connection at a time. It blocks when it writes, as the harshest daemon would.
//
// Unless a handler says otherwise, a call gets a plain success, and exec knows these commands:
//   cat        copies input to output, and fails if the client oversteps its credit
//   echo X Y   writes X to stdout and Y to stderr
//   exit N
//   late       times out
//   yes        writes until it is cancelled or signalled
//   wait       writes "ready", then "ROWSxCOLUMNS" for each resize, and dies of any signal but SIGINT
// Any other succeeds in silence. None can start as the user `absent`.
class MockDaemon {
 public:
  // Runs on the mock's thread. Returns whether it dealt with the request. What it throws becomes the call's Error.
  using Handler = std::function<bool(MockDaemon&, const proto::Request&)>;

  static constexpr const char* sandbox_id = "00000000000000aa";
  static constexpr const char* snapshot_id = "00000000000000bb";
  static constexpr uint32_t command_pid = 77;

  explicit MockDaemon(Handler handler = {});
  MockDaemon(const MockDaemon&) = delete;
  MockDaemon& operator=(const MockDaemon&) = delete;
  ~MockDaemon();

  std::string socket_path() const { return folder_ / "socket"; }
  // Those of one kind that it has received so far.
  std::vector<proto::Request> requests(proto::Request::BodyCase kind);

  // For handlers.
  void send(uint64_t id, proto::Reply reply, bool last = true);
  void send_bytes(std::string_view bytes);
  void hang_up();

 private:
  void serve();
  std::optional<proto::Request> receive(bool wait = true);
  void answer(const proto::Request& request);
  void exec(uint64_t id, const proto::Command& command);
  void send_output(uint64_t id, proto::Data::Channel channel, const std::string& bytes);
  void copy_input(uint64_t id);
  proto::Exit await_signal(uint64_t id, bool flood);

  Handler handler_;
  TempDir folder_;
  UnixListener listener_;
  Fd peer_;
  FrameDecoder decoder_;
  Locked<std::vector<proto::Request>> requests_;
  std::thread thread_;
};

}  // namespace forkd::test
