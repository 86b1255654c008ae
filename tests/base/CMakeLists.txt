forkd_test(base_test LABEL unit SOURCES base_test.cc)
