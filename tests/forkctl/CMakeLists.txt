forkd_test(forkctl_test LABEL unit
  SOURCES build_test.cc commands_test.cc copy_test.cc detached_test.cc exec_test.cc forkctl_process.cc
  LIBRARIES forkd_mock_daemon forkd_disk_inspector
  PROGRAMS forkctl forkd-init)
