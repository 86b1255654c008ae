add_executable(peer-init peer_init.cc)
target_link_libraries(peer-init PRIVATE forkd_guest_boot)
target_link_options(peer-init PRIVATE -static -s LINKER:--gc-sections)
set_target_properties(peer-init PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${FORKD_SHARE_DIR})

add_library(forkd_compare STATIC
  bare_recipe.cc
  census.cc
  compare.cc
  firecracker.cc
  forkd.cc
  peer_process.cc
  qemu.cc)
target_link_libraries(forkd_compare PUBLIC forkd_bench_rig PRIVATE forkd_http_client forkd_pool forkd_vmm)
