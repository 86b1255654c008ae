# The agent, which needs only a socket. Nothing in it changes the machine that it runs on.
add_library(forkd_agent STATIC
  account.cc
  agent.cc
  change_tracker.cc
  command_stdio.cc
  command_stream.cc
  console.cc
  detached_commands.cc
  egress.cc
  event_loop.cc
  file_operations.cc
  file_stream.cc
  file_worker.cc
  folder_watch.cc
  freezer.cc
  host_link.cc
  hosts_file.cc
  input_queue.cc
  launch.cc
  output_tail.cc
  own_leftovers.cc
  reaper.cc
  set_aside.cc
  stream.cc
  stub_resolver.cc
  tcp_stream.cc)
target_link_libraries(forkd_agent PUBLIC forkd_files)

# From the initramfs to a root file system.
add_library(forkd_guest_boot STATIC modules.cc root_tree.cc)
target_link_libraries(forkd_guest_boot PUBLIC forkd_agent PRIVATE forkd_module_index)

add_executable(forkd-init
  cgroup_workload.cc
  command_cgroups.cc
  disk_quota.cc
  free_pages.cc
  freed_objects.cc
  interception.cc
  kernel_leftovers.cc
  main.cc
  memory_overlay.cc
  own_heap.cc
  path_boundaries.cc
  privileges.cc
  renewal.cc
  volume_mounts.cc)
target_link_libraries(forkd-init PRIVATE forkd_guest_boot)
# The whole file stays in the memory of every guest. Its code and constants are one segment, to fill a huge page.
target_link_options(forkd-init PRIVATE -static LINKER:--gc-sections,-z,noseparate-code $<$<CONFIG:Release>:-s>)
