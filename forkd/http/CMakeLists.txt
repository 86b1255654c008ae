# A client of the socket API, so it links nothing of the daemon.
add_library(forkd_http STATIC
  ../e2b/control_routes.cc
  encoding.cc
  exchange.cc
  failure.cc
  ../e2b/file_transfer.cc
  ../e2b/filesystem_service.cc
  ../e2b/json.cc
  ../e2b/daemon_link.cc
  listener.cc
  message_parser.cc
  ../e2b/port_proxy.cc
  ../e2b/process_service.cc
  ../e2b/router.cc
  ../e2b/connect_call.cc
  ../e2b/sandbox_json.cc
  server.cc
  socket.cc
  upload_body.cc)
target_link_libraries(forkd_http PUBLIC forkd_async forkd_base64 forkd_proto PRIVATE forkd_files Boost::json OpenSSL::Crypto z)
