#pragma once

#include <functional>

#include "base/fd.h"
#include "forkd/http/settings.h"

// E2B's API, as a client of the socket API. It holds nothing that outlasts a request.
namespace forkd::http {

// Opens a connection that speaks proto/api.proto, or throws.
using Connector = std::function<Fd()>;

// Throws if it cannot listen. Serves on a thread of its own until the process ends.
void start_server(Settings settings, Connector connect);

}  // namespace forkd::http
