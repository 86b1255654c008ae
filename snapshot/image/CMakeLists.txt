add_library(forkd_cpio STATIC cpio.cc)
target_link_libraries(forkd_cpio PUBLIC forkd_base)
