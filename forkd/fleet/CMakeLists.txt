# These call into the daemon, so they are linked as part of it.
add_library(forkd_fleet OBJECT
  gateway/gateway.cc
  gateway/ledger_link.cc
  gateway/locator.cc
  gateway/members.cc
  gateway/name_lock.cc
  gateway/node_link.cc
  node/port.cc
  gateway/nomad.cc
  gateway/placer.cc
  node/puller.cc
  node/reporter.cc
  gateway/routes.cc
  gateway/session.cc
  gateway/surveys.cc
  tls.cc)
target_link_libraries(forkd_fleet PUBLIC forkd_pool forkd_http Boost::json OpenSSL::SSL PRIVATE forkd_http_client)
