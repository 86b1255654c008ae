#include "tests/client/mock_daemon.h"

#include <sys/socket.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "proto/errors.h"
#include "proto/wire_limits.h"

namespace forkd::test {
namespace {

using proto::Reply;
using proto::Request;

struct ClientGone {};

}  // namespace

MockDaemon::MockDaemon(Handler handler)
    : handler_(std::move(handler)), listener_(socket_path()), thread_([this] { serve(); }) {}

MockDaemon::~MockDaemon() {
  ::shutdown(listener_.fd(), SHUT_RDWR);
  thread_.join();
}

std::vector<Request> MockDaemon::requests(Request::BodyCase kind) {
  std::vector<Request> found = *requests_.lock();
  std::erase_if(found, [&](const Request& request) { return request.body_case() != kind; });
  return found;
}

void MockDaemon::send(uint64_t id, Reply reply, bool last) {
  reply.set_id(id);
  reply.set_last(last);
  std::string frame;
  append_frame(frame, reply.SerializeAsString());
  send_bytes(frame);
}

void MockDaemon::send_bytes(std::string_view bytes) {
  if (::send(peer_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) != std::ssize(bytes)) hang_up();
}

void MockDaemon::hang_up() {
  peer_.reset();
  throw ClientGone();
}

void MockDaemon::serve() {
  while ((peer_ = Fd(::accept4(listener_.fd(), nullptr, nullptr, SOCK_CLOEXEC)))) {
    try {
      for (;;) {
        const Request request = receive().value_or(Request());
        try {
          if (!handler_ || !handler_(*this, request)) answer(request);
        } catch (const Error& error) {
          Reply reply;
          *reply.mutable_error() = to_proto(error);
          send(request.id(), reply);
        }
      }
    } catch (const ClientGone&) {
      decoder_ = {};
    }
  }
}

std::optional<Request> MockDaemon::receive(bool wait) {
  for (;;) {
    if (const auto frame = decoder_.next()) {
      Request request;
      if (!request.ParseFromString(std::string(*frame))) hang_up();
      requests_.lock()->push_back(request);
      return request;
    }
    const auto space = decoder_.space();
    const auto count = ::recv(peer_.get(), space.data(), space.size(), wait ? 0 : MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN) return std::nullopt;
    if (count <= 0) hang_up();
    decoder_.commit(count);
  }
}

void MockDaemon::answer(const Request& request) {
  Reply reply;
  switch (request.body_case()) {
    case Request::kData:
    case Request::kSignal:
    case Request::kResize:
    case Request::kCancel:
    case Request::kBoot:
      return;
    case Request::kExec:
      exec(request.id(), request.exec().command());
      return;
    case Request::kCreate:
      reply.mutable_sandbox()->set_id(sandbox_id);
      if (!request.create().has_command()) break;
      send(request.id(), reply, false);
      exec(request.id(), request.create().command());
      return;
    case Request::kBootPart:
      if (!request.boot_part().end()) return;
      [[fallthrough]];
    case Request::kInspect:
    case Request::kPause:
    case Request::kResume:
    case Request::kUpdate:
      reply.mutable_sandbox()->set_id(sandbox_id);
      break;
    case Request::kListSandboxes:
      reply.mutable_sandboxes();
      break;
    case Request::kBranch:
      for (uint32_t i = 0; i < request.branch().count(); ++i)
        reply.mutable_sandboxes()->add_sandboxes()->set_id(cat("branch", i));
      break;
    case Request::kCommit:
    case Request::kInspectSnapshot:
    case Request::kTagSnapshot:
      reply.mutable_snapshot()->set_id(snapshot_id);
      break;
    case Request::kStatus:
      reply.mutable_status()->set_api_version(api_version);
      break;
    case Request::kListSnapshots:
      reply.mutable_snapshots();
      break;
    case Request::kCollectGarbage:
      reply.mutable_collected();
      break;
    case Request::kSetPool:
      reply.mutable_pool()->set_min(request.set_pool().min());
      break;
    case Request::kListPools:
      reply.mutable_pools();
      break;
    default:
      reply.mutable_done();
  }
  send(request.id(), reply);
}

void MockDaemon::exec(uint64_t id, const proto::Command& command) {
  if (command.user() == "absent") fail(ErrorCode::invalid_argument, "no such user");
  Reply reply;
  reply.mutable_started()->set_pid(command_pid);
  send(id, reply, command.detach());
  if (command.detach()) return;

  proto::Exit& exit = *reply.mutable_exit();
  const std::string& program = command.argv(0);
  if (program == "cat" && command.open_stdin()) copy_input(id);
  if (program == "echo") {
    send_output(id, proto::Data::STDOUT, command.argv(1));
    send_output(id, proto::Data::STDERR, command.argv(2));
  }
  if (program == "exit") exit.set_status(std::stoi(command.argv(1)));
  if (program == "late") exit.set_timed_out(true);
  if (program == "yes" || program == "wait") exit = await_signal(id, program == "yes");
  send(id, reply);
}

void MockDaemon::send_output(uint64_t id, proto::Data::Channel channel, const std::string& bytes) {
  Reply reply;
  reply.mutable_data()->set_channel(channel);
  reply.mutable_data()->set_bytes(bytes);
  send(id, reply, false);
}

// Credit is held back until the window is used up, so a client that ignores the window is found out.
void MockDaemon::copy_input(uint64_t id) {
  size_t unpaid = 0;
  for (;;) {
    const auto request = receive(unpaid < stream_window_bytes);
    if (!request) {
      Reply reply;
      reply.mutable_credit()->set_bytes(std::exchange(unpaid, 0));
      send(id, reply, false);
      continue;
    }
    const std::string& bytes = request->data().bytes();
    unpaid += bytes.size();
    if (unpaid > stream_window_bytes || bytes.size() > max_data_bytes) fail(ErrorCode::invalid_argument, "no credit");
    send_output(id, proto::Data::STDOUT, bytes);
    if (request->data().end()) return;
  }
}

proto::Exit MockDaemon::await_signal(uint64_t id, bool flood) {
  if (!flood) send_output(id, proto::Data::STDOUT, "ready");
  for (;;) {
    const auto request = receive(!flood);
    if (!request) {
      send_output(id, proto::Data::STDOUT, std::string(max_data_bytes, 'y'));
    } else if (request->has_cancel()) {
      fail(ErrorCode::cancelled, "cancelled");
    } else if (request->has_resize()) {
      send_output(id, proto::Data::STDOUT, cat(request->resize().rows(), "x", request->resize().columns()));
    } else if (request->has_signal() && request->signal().number() == SIGINT) {
      send_output(id, proto::Data::STDOUT, "ignored");
    } else if (request->has_signal()) {
      proto::Exit exit;
      exit.set_signal(request->signal().number());
      exit.set_status(128 + exit.signal());
      return exit;
    }
  }
}

}  // namespace forkd::test
