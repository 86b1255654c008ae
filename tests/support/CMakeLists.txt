# A suite whose cases pass, skip and fail, for tests/python/harness.
add_executable(sample_suite sample_suite.cc)
target_link_libraries(sample_suite PRIVATE forkd_test_support)
