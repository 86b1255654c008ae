add_library(forkd_mock_daemon STATIC mock_daemon.cc)
target_link_libraries(forkd_mock_daemon PUBLIC forkd_proto forkd_test_support)

forkd_test(client_test LABEL unit SOURCES client_test.cc LIBRARIES forkd_client forkd_mock_daemon)
