add_library(forkd_disk_inspector STATIC disk_inspector.cc)
target_link_libraries(forkd_disk_inspector PUBLIC forkd_proto forkd_test_support PRIVATE zstd)

forkd_test(image_test LABEL unit SOURCES boot_files_test.cc tree_test.cc LIBRARIES forkd_image forkd_disk_inspector)
