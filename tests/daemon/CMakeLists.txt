forkd_test(daemon_test LABEL probe
  SOURCES admission_test.cc failure_test.cc lifecycle_test.cc operation_test.cc pool_test.cc recovery_test.cc rig.cc
    audit_test.cc recipe_test.cc tenant_test.cc volume_test.cc
  LIBRARIES forkd_own_daemon forkd_cpu_feature forkd_snapshot_store forkd_test_audit
  PROGRAMS forkctl)
