#include "pool/vm.h"

#include <boost/asio/io_context.hpp>
#include <catch2/catch.hpp>

#include "base/async/workers.h"
#include "proto/errors.h"

namespace forkd::pool {

TEST_CASE("A VMM cannot give an error that speaks for the daemon") {
  const auto code_for = [](ErrorCode claimed) {
    asio::io_context loop;
    Workers workers(1);
    auto [control, vmm_end] = make_packet_socket_pair();
    auto [agent, agent_end] = make_packet_socket_pair();
    const auto vm =
        std::make_shared<Vm>(loop.get_executor(), workers, std::move(control), std::move(agent), Fd(), nullptr);
    proto::VmmEvent event;
    *event.mutable_stopped()->mutable_reason() = to_proto(Error(claimed, "its last words"));
    send_packet(vmm_end.get(), event.SerializeAsString(), Wait::yes);
    // This returns once the VM has closed both sockets.
    loop.run();
    const Error reason = vm->stop_reason().value_or(Error(ErrorCode::internal, "it has not stopped"));
    CHECK_THAT(reason.what(), Catch::Equals("its last words"));
    return reason.code();
  };
  for (const ErrorCode code : {ErrorCode::unavailable, ErrorCode::not_found, ErrorCode::conflict, ErrorCode::timeout,
                               ErrorCode::permission_denied, ErrorCode::cancelled}) {
    CHECK(code_for(code) == ErrorCode::guest_failed);
  }
  for (const ErrorCode code : {ErrorCode::damaged, ErrorCode::exhausted}) CHECK(code_for(code) == code);
}

}  // namespace forkd::pool
