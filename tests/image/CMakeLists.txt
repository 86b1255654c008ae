add_library(forkd_disk_inspector STATIC disk_inspector.cc)
target_link_libraries(forkd_disk_inspector PUBLIC forkd_proto forkd_test_support PRIVATE zstd)

forkd_test(image_test LABEL unit
  SOURCES boot_files_test.cc container_image_test.cc container_tools_test.cc made_up_image.cc tree_test.cc
  LIBRARIES forkd_image forkd_disk_inspector forkd_mock_daemon
  PROGRAMS forkctl forkd-init)
