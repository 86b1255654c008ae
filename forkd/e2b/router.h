#pragma once

#include "forkd/e2b/context.h"
#include "forkd/http/server.h"

namespace forkd::http {

// Authenticates a request, and passes it to the part that serves it.
class Router {
 public:
  Router(Settings settings, Connector connect) : settings_(std::move(settings)), connect_(std::move(connect)) {}

  const Settings& settings() const { return settings_; }
  // `on_admitted` runs once the request counts as a tenant's.
  Task<> serve(Exchange& exchange, const std::function<void()>& on_admitted);

 private:
  Settings settings_;
  Connector connect_;
  std::map<std::string, Share> shares_;
  size_t requests_ = 0;
};

}  // namespace forkd::http
