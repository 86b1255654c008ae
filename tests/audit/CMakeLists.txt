add_library(forkd_test_audit STATIC records.cc)
target_link_libraries(forkd_test_audit PUBLIC forkd_test_support forkd_client Boost::json)

forkd_test(audit_log_test LABEL unit SOURCES log_test.cc LIBRARIES forkd_audit_log forkd_test_audit)
