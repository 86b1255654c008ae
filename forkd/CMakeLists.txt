add_subdirectory(emulated)

add_executable(forkd
  api.cc
  boot_upload.cc
  call.cc
  command_relay.cc
  connection.cc
  daemon.cc
  host.cc
  main.cc
  paused_record.cc
  sandbox.cc
  sandbox_service.cc
  sandbox_table.cc)
target_link_libraries(forkd PRIVATE forkd_pool forkd_emulated CLI11::CLI11)
add_dependencies(forkd forkd-vmm)
# It runs once, and optimising CLI11's templates doubles the time that it takes to compile.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
