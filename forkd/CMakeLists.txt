add_subdirectory(audit)
add_subdirectory(emulated)
add_subdirectory(fleet)
add_subdirectory(http)
add_subdirectory(network)

add_library(forkd_settings STATIC config_file.cc settings.cc)
target_link_libraries(forkd_settings PUBLIC forkd_pool forkd_network_policy PRIVATE forkd_toml_text)

# From a client's socket to a guest's agent. It knows nothing of sandboxes or tenants.
add_library(forkd_calls STATIC
  call.cc command_relay.cc connection.cc file_relay.cc guest_relay.cc list_parts.cc named_sandbox.cc scope.cc)
target_link_libraries(forkd_calls PUBLIC forkd_pool PRIVATE forkd_files OpenSSL::Crypto)

add_executable(forkd
  api.cc
  boot_upload.cc
  creator.cc
  daemon.cc
  disk_ledger.cc
  disk_pressure.cc
  disk_quota.cc
  events.cc
  gate.cc
  host.cc
  journal.cc
  lifecycle.cc
  main.cc
  memory_relief.cc
  metrics.cc
  metrics_server.cc
  monitor.cc
  pausing.cc
  recovery.cc
  sandbox.cc
  sandbox_defaults.cc
  sandbox_table.cc
  shutdown.cc
  snapshot_service.cc
  systemd.cc
  tenants.cc
  timeouts.cc
  transfer_service.cc
  volumes/attachment.cc
  volumes/calls.cc
  volumes/catalog.cc
  volumes/lease.cc
  volumes/volume_file.cc
  workspace.cc)
target_link_libraries(forkd PRIVATE forkd_calls forkd_settings forkd_client forkd_emulated CLI11::CLI11 OpenSSL::Crypto)
target_link_libraries(forkd PRIVATE forkd_audit forkd_bundle_store forkd_http forkd_fleet forkd_network)
add_dependencies(forkd forkd-vmm)
# None of these runs long enough to gain from optimisation, which doubles the time that they take to compile.
set_source_files_properties(main.cc config_file.cc settings.cc metrics_server.cc
  PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
# GCC 12 takes the frames that Asio allocates for coroutines for a mismatch, depending on what it inlines.
set_source_files_properties(api.cc lifecycle.cc pausing.cc PROPERTIES COMPILE_OPTIONS -Wno-mismatched-new-delete)
