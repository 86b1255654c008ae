forkd_test(base_test LABEL unit
  SOURCES base_test.cc http_client_test.cc module_index_test.cc toml_test.cc
  LIBRARIES forkd_http_client forkd_module_index forkd_toml_text)
