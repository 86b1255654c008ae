# A client of the socket API, so it links nothing of the daemon.
add_library(forkd_http STATIC
  control_api.cc
  encoding.cc
  exchange.cc
  failure.cc
  file_transfer.cc
  filesystem_api.cc
  json.cc
  link.cc
  listener.cc
  message_parser.cc
  port_proxy.cc
  process_api.cc
  router.cc
  rpc.cc
  sandbox_json.cc
  server.cc
  socket.cc
  upload_body.cc)
target_link_libraries(forkd_http PUBLIC forkd_async forkd_base64 forkd_proto PRIVATE forkd_files Boost::json OpenSSL::Crypto z)
