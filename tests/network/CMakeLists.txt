forkd_test(network_test LABEL unit
  SOURCES flow_test.cc outside_test.cc policy_test.cc stub_resolver_test.cc
  LIBRARIES forkd_network_io forkd_agent)
