add_executable(probe-guest start.S commands.cc main.cc serial.cc vsock.cc)
target_include_directories(probe-guest PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(probe-guest PRIVATE
  -O2 -mgeneral-regs-only -fno-pic -fno-stack-protector -fno-asynchronous-unwind-tables -fno-sanitize=all
  -U_FORTIFY_SOURCE -U_GLIBCXX_ASSERTIONS $<$<COMPILE_LANGUAGE:CXX>:-fno-exceptions -fno-rtti -fno-builtin>)
target_link_options(probe-guest PRIVATE
  -nostdlib -static -no-pie -fno-sanitize=all LINKER:-T,${CMAKE_CURRENT_SOURCE_DIR}/probe.ld,--build-id=none,-z,norelro)
set_target_properties(probe-guest PROPERTIES
  POSITION_INDEPENDENT_CODE OFF
  RUNTIME_OUTPUT_DIRECTORY ${FORKD_SHARE_DIR}
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/probe.ld)
