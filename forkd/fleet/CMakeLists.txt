# These call into the daemon, so they are linked as part of it.
add_library(forkd_fleet OBJECT
  gateway.cc
  ledger_link.cc
  locator.cc
  members.cc
  name_lock.cc
  node_link.cc
  node_port.cc
  nomad.cc
  placer.cc
  puller.cc
  reporter.cc
  routes.cc
  session.cc
  surveys.cc
  tls.cc)
target_link_libraries(forkd_fleet PUBLIC forkd_pool forkd_http Boost::json OpenSSL::SSL)
target_compile_options(forkd_fleet PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-mismatched-new-delete>)
# None of these runs long enough to gain from optimisation, which doubles the time that they take to compile.
set_source_files_properties(locator.cc members.cc nomad.cc puller.cc reporter.cc surveys.cc
  PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
