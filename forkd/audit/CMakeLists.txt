# The log itself, which knows nothing of sandboxes.
add_library(forkd_audit_log STATIC log.cc reader.cc record.cc segments.cc)
target_link_libraries(forkd_audit_log PUBLIC forkd_pool Boost::json)

add_library(forkd_audit STATIC calls.cc changes.cc options.cc service.cc trail.cc)
target_link_libraries(forkd_audit PUBLIC forkd_audit_log forkd_network PRIVATE OpenSSL::Crypto)
