add_library(forkd_gateway STATIC
  fan_out.cc
  gateway.cc
  ledger_link.cc
  list_merge.cc
  locator.cc
  members.cc
  name_lock.cc
  node_link.cc
  nomad.cc
  placer.cc
  routes.cc
  session.cc
  wire_fields.cc)
target_link_libraries(forkd_gateway PUBLIC forkd_fleet PRIVATE forkd_client forkd_guest_relay forkd_http_client Boost::json)
