add_executable(linux-test-tool tool/main.cc tool/resident.cc tool/workloads.cc)
target_link_libraries(linux-test-tool PRIVATE forkd_base)
target_link_options(linux-test-tool PRIVATE -static -s LINKER:--gc-sections)

forkd_test(linux_test LABEL linux
  SOURCES
    audit_test.cc
    boundary_test.cc
    clone_test.cc
    command_test.cc
    device_test.cc
    fixture.cc
    kvm_state_test.cc
    lifecycle_test.cc
    memory_test.cc
    mocks.cc
    neighbour_test.cc
    network_test.cc
    scrub_test.cc
    uniqueness_test.cc
    volume_test.cc
    workspace_test.cc
    workstation_test.cc
  LIBRARIES forkd_own_daemon forkd_emulated
  PROGRAMS forkd-init linux-test-tool)
target_link_libraries(linux_test PRIVATE forkd_bundle_store forkd_network_policy forkd_test_audit)
add_dependencies(linux_test forkctl)
set_source_files_properties(mocks.cc PROPERTIES COMPILE_DEFINITIONS SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
# It takes the longest, so it starts first.
set_tests_properties(linux_test PROPERTIES COST 1000 TIMEOUT 1800)
