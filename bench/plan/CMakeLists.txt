add_library(forkd_plan STATIC
  advice.cc
  crowd.cc
  guard.cc
  host_reading.cc
  memory_meter.cc
  page.cc
  plan.cc
  planner.cc
  plot.cc
  ramp.cc
  records.cc
  request.cc
  site.cc
  summary.cc
  trial.cc)
target_link_libraries(forkd_plan PUBLIC forkd_own_daemon forkd_bench_report PRIVATE forkd_pool Boost::json fmt::fmt)
add_dependencies(forkd_plan forkctl)
# The load's time goes to system calls, and optimisation doubles the time that these take to compile.
target_compile_options(forkd_plan PRIVATE -O0 -U_FORTIFY_SOURCE)
