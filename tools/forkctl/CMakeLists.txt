add_executable(forkctl
  audit_command.cc
  build_commands.cc
  command_line.cc
  completion.cc
  copy_command.cc
  detached_commands.cc
  doctor.cc
  exec.cc
  findings.cc
  host_commands.cc
  json.cc
  main.cc
  output_file.cc
  port_command.cc
  publish_commands.cc
  report.cc
  sandbox_commands.cc
  sandbox_options.cc
  self_test/linux_checks.cc
  self_test/probe_checks.cc
  self_test/session.cc
  signals.cc
  snapshot_commands.cc
  table.cc
  terminal.cc
  top.cc
  transfer_progress.cc
  volume_archive.cc
  volume_commands.cc)
target_link_libraries(forkctl PRIVATE forkd_builder forkd_kvm_check forkd_transfer CLI11::CLI11 Boost::json zstd)
# None of these runs long enough to gain from optimisation, which doubles the time that they take to compile.
set_source_files_properties(command_line.cc host_commands.cc json.cc report.cc sandbox_commands.cc snapshot_commands.cc
  completion.cc findings.cc self_test/linux_checks.cc self_test/probe_checks.cc self_test/session.cc table.cc
  PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
