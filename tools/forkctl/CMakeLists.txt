add_executable(forkctl
  command_line.cc
  doctor.cc
  exec.cc
  json.cc
  main.cc
  report.cc
  terminal.cc)
target_link_libraries(forkctl PRIVATE forkd_builder forkd_kvm_check CLI11::CLI11 Boost::json)
# Neither runs long enough to gain from optimisation, which doubles the time that their templates take to compile.
set_source_files_properties(command_line.cc json.cc PROPERTIES COMPILE_OPTIONS "-O0;-U_FORTIFY_SOURCE")
