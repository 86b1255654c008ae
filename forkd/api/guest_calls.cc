#include "forkd/api/guest_calls.h"

#include "forkd/relay/command_relay.h"
#include "forkd/relay/file_relay.h"
#include "forkd/relay/port_relay.h"

namespace forkd::daemon {
namespace {

uint16_t checked_port(const proto::PortRef& ref) {
  if (ref.port() == 0 || ref.port() > UINT16_MAX) fail(ErrorCode::invalid_argument, "a port is from 1 to 65535");
  return static_cast<uint16_t>(ref.port());
}

}  // namespace

Task<> GuestCalls::exec(const Ask& ask) const {
  const auto vm = co_await lifecycle.use(*ask.call, ask.sandbox);
  proto::Command command = ask.sandbox->complete(ask.request.exec().command());
  audit.follow_command(*ask.call, ask.caller, *ask.sandbox, command);
  const auto relay = start_command(ask.call, vm, std::move(command));
  co_await relay->pass_input();
}

Task<> GuestCalls::reach_detached_commands(const Ask& ask) const {
  const auto vm = co_await lifecycle.use(*ask.call, ask.sandbox);
  co_await relay_detached_call(ask.call, vm, ask.request);
}

Task<> GuestCalls::files(const Ask& ask) const {
  const auto vm = co_await lifecycle.use(*ask.call, ask.sandbox);
  const std::string default_user = ask.sandbox->complete({}).user();
  co_await relay_files(ask.call, vm, ask.request.files(), default_user);
}

Task<> GuestCalls::connect_port(const Ask& ask) const {
  const uint16_t guest_port = checked_port(ask.request.connect_port());
  const auto vm = co_await lifecycle.use(*ask.call, ask.sandbox);
  co_await relay_port(ask.call, vm, guest_port);
}

Task<> GuestCalls::publish_port(const Ask& ask) const {
  const uint16_t guest_port = checked_port(ask.request.publish_port());
  co_await lifecycle.use(*ask.call, ask.sandbox);
  const uint16_t host_port = co_await ports.publish(ask.sandbox, guest_port);
  proto::PublishedPort published;
  published.set_address(network::endpoint_text("127.0.0.1", host_port));
  published.set_host_port(host_port);
  published.set_guest_port(guest_port);
  ask.answer(&proto::Reply::mutable_published_port, std::move(published));
}

Task<> GuestCalls::unpublish_port(const Ask& ask) const {
  co_await ports.unpublish(ask.sandbox, checked_port(ask.request.unpublish_port()));
  ask.done();
}

}  // namespace forkd::daemon
