add_library(forkd_async STATIC async.cc)
# Asio's non-template code is compiled once, in async.cc.
target_compile_definitions(forkd_async PUBLIC BOOST_ASIO_SEPARATE_COMPILATION BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(forkd_async PUBLIC forkd_base Boost::headers spdlog::spdlog)

add_library(forkd_pool STATIC
  admission.cc
  agent_link.cc
  capacity.cc
  capture.cc
  cgroups.cc
  core_guard.cc
  cpu_compatibility.cc
  foreground.cc
  guest_command.cc
  host_memory.cc
  launcher.cc
  packet_channel.cc
  parked_stock.cc
  pool_policy.cc
  pool_sizer.cc
  process_memory.cc
  restore_plan.cc
  secret_scan.cc
  shell_stock.cc
  start_trace.cc
  unused_pages.cc
  victims.cc
  vm.cc
  vm_changes.cc
  vm_process.cc
  warm_pool.cc
  warm_pools.cc
  working_set.cc
  zygote.cc)
target_link_libraries(forkd_pool PUBLIC forkd_snapshot_store forkd_proto forkd_async)
