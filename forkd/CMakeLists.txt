add_subdirectory(audit)
add_subdirectory(fleet)
add_subdirectory(http)
add_subdirectory(network)

add_library(forkd_settings STATIC config_file.cc settings.cc)
target_link_libraries(forkd_settings PUBLIC forkd_pool forkd_network_policy PRIVATE forkd_toml_text)

# From a client's socket to a guest's agent. It knows nothing of sandboxes or tenants.
add_library(forkd_calls STATIC
  rpc/call.cc relay/command_relay.cc rpc/connection.cc relay/file_relay.cc relay/guest_relay.cc rpc/list_parts.cc rpc/call_table.cc rpc/scope.cc)
target_link_libraries(forkd_calls PUBLIC forkd_pool PRIVATE forkd_files OpenSSL::Crypto)

add_executable(forkd
  api/api.cc
  snapshots/boot_upload.cc
  sandbox/creator.cc
  daemon.cc
  host/disk_ledger.cc
  sandbox/disk_pressure.cc
  host/disk_quota.cc
  api/events.cc
  host/gate.cc
  host/host.cc
  host/journal.cc
  sandbox/lifecycle.cc
  main.cc
  sandbox/memory_relief.cc
  host/metrics.cc
  http/metrics_server.cc
  sandbox/monitor.cc
  sandbox/pausing.cc
  sandbox/recovery.cc
  sandbox/sandbox.cc
  sandbox/options.cc
  sandbox/table.cc
  sandbox/shutdown.cc
  snapshots/service.cc
  systemd.cc
  host/tenants.cc
  sandbox/timeouts.cc
  snapshots/transfers.cc
  volumes/attachment.cc
  api/volume_calls.cc
  volumes/catalog.cc
  volumes/lease.cc
  volumes/volume_file.cc
  sandbox/workspace.cc)
target_link_libraries(forkd PRIVATE forkd_calls forkd_settings forkd_client forkd_emulated CLI11::CLI11 OpenSSL::Crypto)
target_link_libraries(forkd PRIVATE forkd_audit forkd_bundle_store forkd_http forkd_fleet forkd_network)
add_dependencies(forkd forkd-vmm)
