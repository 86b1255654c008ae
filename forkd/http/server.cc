#include "forkd/http/server.h"

#include <netinet/tcp.h>
#include <spdlog/spdlog.h>

#include "base/descriptor_limit.h"
#include "base/error.h"
#include "forkd/http/listener.h"
#include "forkd/e2b/router.h"

namespace forkd::http {
namespace {

using namespace std::chrono_literals;

// Closing on unread input would reset the connection, and the client could lose the response that says why.
Task<> close_gently(Socket& socket) {
  socket.end_output();
  const Clock::time_point deadline = Clock::now() + 5s;
  for (;;) {
    const std::optional<std::string> bytes = co_await socket.read(deadline);
    if (!bytes || bytes->empty()) co_return;
  }
}

class Server {
 public:
  Server(Settings settings, Connector connect) : router_(std::move(settings), std::move(connect)) {}

  // It never returns, so `self` lives for as long as its clients do.
  static Task<> accept(std::unique_ptr<Server> self, asio::ip::tcp::acceptor acceptor) {
    const Executor executor = acceptor.get_executor();
    for (;;) {
      Fd client = co_await next_client(acceptor);
      spawn(executor, self->serve(executor, std::move(client)));
    }
  }

 private:
  struct Client {
    Socket socket;
    std::optional<std::list<Client*>::iterator> idle_place;
    bool evicted = false;
  };

  Task<> serve(Executor executor, Fd fd) {
    const int on = 1;
    ::setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    ::setsockopt(fd.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    Client client{Socket(executor, std::move(fd), "the client")};
    ++open_;
    const OnExit leave([this, &client] {
      set_busy(client);
      if (!client.evicted) --open_;
    });
    set_idle(client);
    // Whoever has waited longest makes room, so that strangers who only connect cannot lock tenants out.
    if (open_ > router_.settings().connections) evict(*idle_.front());
    try {
      std::string input;
      for (bool again = true; again;) again = co_await serve_request(client, input);
      co_await close_gently(client.socket);
    } catch (const std::exception& error) {
      spdlog::debug("closing an HTTP connection: {}", printable(error.what()));
    }
  }

  Task<bool> serve_request(Client& client, std::string& input) {
    Exchange exchange(client.socket, input, router_.settings());
    const std::function<void()> on_admitted = [this, &client] { set_busy(client); };
    std::optional<Failure> failure;
    try {
      const bool arrived = co_await exchange.read_head();
      if (arrived) co_await router_.serve(exchange, on_admitted);
    } catch (const std::exception& error) {
      // Only a cut connection tells the client that a body is not whole.
      if (exchange.begun()) throw;
      failure = Failure::from(error);
    }
    set_idle(client);
    if (failure) {
      spdlog::debug("{} {}: {}", exchange.request().method, printable(exchange.path()), printable(failure->what()));
      co_await exchange.respond(*failure);
    }
    co_return exchange.reusable();
  }

  void set_idle(Client& client) {
    set_busy(client);
    if (!client.evicted) client.idle_place = idle_.insert(idle_.end(), &client);
  }

  void set_busy(Client& client) {
    if (const auto place = std::exchange(client.idle_place, std::nullopt)) idle_.erase(*place);
  }

  void evict(Client& client) {
    set_busy(client);
    client.evicted = true;
    --open_;
    client.socket.cut();
  }

  Router router_;
  size_t open_ = 0;
  std::list<Client*> idle_;  // Those without a tenant's request under way, longest first.
};

}  // namespace

void start_server(Settings settings, Connector connect) {
  // A request takes up to three descriptors of this process, and sandboxes need most.
  constexpr size_t descriptors_per_connection = 8;
  raise_descriptor_limit();
  settings.connections =
      std::min<size_t>(settings.connections, descriptor_limit().rlim_cur / descriptors_per_connection);

  auto loop = std::make_unique<asio::io_context>(1);
  asio::ip::tcp::acceptor acceptor = listen_on(*loop, settings.address, "HTTP");
  const asio::ip::tcp::endpoint bound = acceptor.local_endpoint();
  // Without a domain, the SDKs would build host names under E2B's own.
  if (settings.domain.empty()) settings.domain = cat("localhost:", bound.port());
  spdlog::info("E2B's API is on {}, port {}, for {} connections", bound.address().to_string(), bound.port(),
               settings.connections);
  if (!bound.address().is_loopback()) spdlog::warn("HTTP carries API keys in the clear: put a proxy with TLS in front");

  auto server = std::make_unique<Server>(std::move(settings), std::move(connect));
  spawn(loop->get_executor(), Server::accept(std::move(server), std::move(acceptor)));
  run_detached(std::move(loop));
}

}  // namespace forkd::http
