add_library(forkd_volumes STATIC attachment.cc catalog.cc lease.cc volume_file.cc)
target_link_libraries(forkd_volumes PUBLIC forkd_host)
