add_subdirectory(probe)
add_subdirectory(compare)
add_subdirectory(micro)

add_library(forkd_own_daemon STATIC own_daemon.cc)
target_link_libraries(forkd_own_daemon PUBLIC forkd_builder)
add_dependencies(forkd_own_daemon forkd probe-guest)

add_library(forkd_bench_report STATIC report.cc)
target_link_libraries(forkd_bench_report PUBLIC forkd_base PRIVATE fmt::fmt)

add_subdirectory(plan)

add_executable(forkd-bench
  branch.cc
  burst.cc
  cold_start.cc
  density.cc
  gateway.cc
  latency.cc
  load.cc
  main.cc
  pool_sizing.cc
  scale.cc
  sharing.cc
  trace.cc)
target_link_libraries(forkd-bench
  PRIVATE forkd_compare forkd_own_daemon forkd_bench_report forkd_plan forkd_files forkd_image CLI11::CLI11)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
