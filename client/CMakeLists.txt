add_library(forkd_client STATIC client.cc connection.cc exec.cc)
target_link_libraries(forkd_client PUBLIC forkd_proto)
