add_executable(forkd-microbench pages.cc request.cc virtqueue.cc)
target_link_libraries(forkd-microbench PRIVATE
  benchmark::benchmark_main forkd_audit_log forkd_network_policy forkd_pool forkd_vmm)
