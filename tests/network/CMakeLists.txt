forkd_test(network_test LABEL unit
  SOURCES flow_test.cc host_network_test.cc policy_test.cc stub_resolver_test.cc
  LIBRARIES forkd_network_io forkd_agent)
