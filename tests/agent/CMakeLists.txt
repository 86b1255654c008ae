forkd_test(agent_test LABEL unit
  SOURCES agent_process.cc command_test.cc control_test.cc detached_test.cc file_test.cc host_end.cc
    steering_test.cc text_test.cc
  LIBRARIES forkd_agent)
