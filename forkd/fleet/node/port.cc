#include "forkd/fleet/node/port.h"

#include <spdlog/spdlog.h>

#include <list>

#include "base/error.h"
#include "base/unix_socket.h"
#include "forkd/fleet/tls.h"
#include "forkd/http/listener.h"
#include "forkd/http/socket.h"
#include "proto/fleet.pb.h"

namespace forkd::fleet {
namespace {

using namespace std::chrono_literals;

// `locked` has the names that this gateway holds.
proto::LedgerReply apply(const proto::LedgerRequest& request, Ledger& ledger, std::set<Ledger::Name>& locked) {
  proto::LedgerReply reply;
  if (request.has_lock()) {
    reply.set_busy(!ledger.lock(request.lock()));
    if (!reply.busy()) locked.insert(request.lock());
    for (std::string& node : ledger.nodes_with(request.lock())) reply.add_nodes(std::move(node));
  }
  if (request.has_unlock() && locked.erase(request.unlock()) != 0) ledger.unlock(request.unlock(), Clock::now());
  for (const Ledger::Name name : request.add().names()) ledger.add(request.add().node(), name);
  for (const Ledger::Name name : request.remove().names()) ledger.remove(request.remove().node(), name);
  if (const proto::NodeNames& reported = request.replace(); request.has_replace()) {
    ledger.replace(reported.node(), {reported.names().begin(), reported.names().end()}, Clock::now());
  }
  return reply;
}

class NodePort {
 public:
  NodePort(const Settings& settings, std::string socket_path, SharedNodeState node_state)
      : identity_(Role::node, settings), socket_path_(std::move(socket_path)), node_state_(std::move(node_state)) {}

  // It never returns, so `self` lives for as long as its connections do.
  static Task<> accept(std::unique_ptr<NodePort> self, asio::ip::tcp::acceptor acceptor) {
    const Executor executor = acceptor.get_executor();
    for (;;) {
      Fd client = co_await http::next_client(acceptor);
      spawn(executor, self->serve(executor, std::move(client)));
    }
  }

 private:
  static constexpr size_t max_strangers = 256;

  Task<> serve(Executor executor, Fd socket) {
    TlsStream gateway(executor, identity_);
    try {
      co_await admit(gateway, std::move(socket));
      const std::string_view frame = co_await gateway.read_frame();
      proto::Greeting greeting;
      if (!greeting.ParseFromArray(frame.data(), static_cast<int>(frame.size())) ||
          greeting.protocol_version() > fleet_protocol_version) {
        spdlog::warn("a gateway is too new for this node: upgrade the nodes first");
      } else if (greeting.purpose() == proto::Greeting::REPORTS) {
        co_await send_reports(gateway);
      } else if (greeting.purpose() == proto::Greeting::LEDGER) {
        co_await serve_ledger(gateway);
      } else {
        co_await pass_calls(executor, gateway);
      }
    } catch (const Error& error) {
      spdlog::debug("a connection to the fleet's port ended: {}", error.what());
    }
  }

  // Whoever has taken longest to prove itself makes room, so that strangers cannot lock gateways out.
  Task<> admit(TlsStream& stream, Fd socket) {
    if (strangers_.size() >= max_strangers) {
      strangers_.front()->cut();
      strangers_.pop_front();
    }
    strangers_.push_back(&stream);
    const OnExit leave([this, &stream] { strangers_.remove(&stream); });
    co_await stream.accept(std::move(socket));
  }

  // If the daemon's thread hangs, they stop, and gateways turn to other nodes.
  Task<> send_reports(TlsStream& gateway) {
    for (uint64_t sent = 0;;) {
      if (node_state_->lock()->number == sent) {
        co_await sleep_for(100ms);
        continue;
      }
      std::string report;
      {
        const auto latest = node_state_->lock();
        sent = latest->number;
        report = latest->report;
      }
      co_await gateway.write_frame(std::move(report));
    }
  }

  Task<> serve_ledger(TlsStream& gateway) {
    std::set<Ledger::Name> locked;
    const OnExit unlock([&] {
      for (const Ledger::Name name : locked) node_state_->lock()->ledger.unlock(name, Clock::now());
    });
    for (;;) {
      gateway.cut_at(Clock::now() + silence_limit);
      const std::string_view frame = co_await gateway.read_frame();
      proto::LedgerRequest request;
      if (!request.ParseFromArray(frame.data(), static_cast<int>(frame.size()))) co_return;
      std::string reply = apply(request, node_state_->lock()->ledger, locked).SerializeAsString();
      co_await gateway.write_frame(std::move(reply));
    }
  }

  Task<> pass_calls(Executor executor, TlsStream& gateway) {
    http::Socket daemon(executor, connect_unix(socket_path_), "the daemon");
    const std::function<Task<>(size_t)> pass = [&](size_t direction) {
      return direction == 0 ? pass_requests(gateway, daemon) : pass_replies(daemon, gateway);
    };
    co_await run_at_once(2, 2, pass);
  }

  static Task<> pass_requests(TlsStream& gateway, http::Socket& daemon) {
    const OnExit end([&daemon] { daemon.cut(); });
    for (std::string bytes;; bytes.clear()) {
      const std::string_view frame = co_await gateway.read_frame();
      append_frame(bytes, frame);
      co_await daemon.write(bytes);
    }
  }

  static Task<> pass_replies(http::Socket& daemon, TlsStream& gateway) {
    const OnExit end([&daemon, &gateway] {
      gateway.cut();
      daemon.cut();
    });
    for (;;) {
      const std::optional<std::string> bytes = co_await daemon.read(Clock::now() + silence_limit);
      if (bytes ? bytes->empty() : gateway.peer_has_gone()) co_return;
      if (bytes) co_await gateway.write(*bytes);
    }
  }

  TlsIdentity identity_;
  std::string socket_path_;
  SharedNodeState node_state_;
  std::list<TlsStream*> strangers_;  // In their handshake, oldest first.
};

}  // namespace

void start_node_port(const Settings& settings, const std::string& socket_path, SharedNodeState node_state) {
  auto port = std::make_unique<NodePort>(settings, socket_path, std::move(node_state));
  auto loop = std::make_unique<asio::io_context>(1);
  asio::ip::tcp::acceptor acceptor = http::listen_on(*loop, settings.listen, "fleet's");
  const asio::ip::tcp::endpoint bound = acceptor.local_endpoint();
  spdlog::info("gateways reach node {} on {}, port {}", settings.name, bound.address().to_string(), bound.port());
  spawn(loop->get_executor(), NodePort::accept(std::move(port), std::move(acceptor)));
  http::run_detached(std::move(loop));
}

}  // namespace forkd::fleet
