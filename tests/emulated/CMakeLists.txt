forkd_test(emulated_test LABEL unit
  SOURCES confinement_test.cc file_server_test.cc relay_test.cc settings_test.cc
  LIBRARIES forkd_emulated)

add_executable(stand-in-daemon stand_in_daemon.cc)
target_link_libraries(stand-in-daemon PRIVATE forkd_emulated)
add_dependencies(stand-in-daemon forkd-vmm)

forkd_test(emulated_host_test LABEL linux
  SOURCES host_test.cc inside_test.cc
  LIBRARIES forkd_emulated uring
  PROGRAMS forkd-emulated-host stand-in-daemon)
