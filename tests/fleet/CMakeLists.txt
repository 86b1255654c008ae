forkd_test(placement_test LABEL unit SOURCES idle_streams_test.cc placement_test.cc)

add_test(NAME fleet_test COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run)
set_tests_properties(fleet_test PROPERTIES
  LABELS fleet TIMEOUT 900 SKIP_RETURN_CODE 77 ENVIRONMENT FORKD_BUILD=${PROJECT_BINARY_DIR})
