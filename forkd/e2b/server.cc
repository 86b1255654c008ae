#include "forkd/e2b/server.h"

#include <spdlog/spdlog.h>

#include "base/descriptor_limit.h"
#include "forkd/e2b/router.h"
#include "forkd/http/listener.h"

namespace forkd::e2b {

void start_server(http::Settings settings, size_t threads, Connector connect) {
  // A request takes up to three descriptors of this process, and sandboxes need most of the rest.
  constexpr size_t descriptors_per_connection = 8, loops_per_converter = 4;
  raise_descriptor_limit();
  settings.connections =
      std::min<size_t>(settings.connections, descriptor_limit().rlim_cur / descriptors_per_connection);

  http::Listener listener(settings.address, "HTTP", http::start_loops("http", threads));
  const asio::ip::tcp::endpoint bound = listener.endpoint();
  // Without a domain, the SDKs would build host names under E2B's own.
  if (settings.domain.empty()) settings.domain = cat("localhost:", bound.port());
  spdlog::info("E2B's API is on {}, port {}, for {} connections", bound.address().to_string(), bound.port(),
               settings.connections);
  if (!bound.address().is_loopback()) spdlog::warn("HTTP carries API keys in the clear: put a proxy with TLS in front");

  const size_t converters = (threads + loops_per_converter - 1) / loops_per_converter;
  auto router = std::make_shared<Router>(settings, std::move(connect), http::start_loops("http-lists", converters));
  http::serve(std::move(listener), std::move(settings), std::move(router));
}

}  // namespace forkd::e2b
