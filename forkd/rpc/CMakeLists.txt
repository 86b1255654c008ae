add_library(forkd_rpc STATIC call.cc call_table.cc connection.cc list_parts.cc scope.cc)
target_link_libraries(forkd_rpc PUBLIC forkd_async forkd_proto PRIVATE OpenSSL::Crypto)
