cmake_minimum_required(VERSION 3.25)
project(forkd VERSION 0.1.0 LANGUAGES CXX ASM)

option(FORKD_WERROR "Treat compiler warnings as errors" OFF)
option(FORKD_UNITY "Compile several files as one: faster from cold, slower after one edit" ON)
option(FORKD_TESTS "Build the tests" ON)
set(FORKD_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined or thread")

include(cmake/toolchain.cmake)
include(cmake/sanitizers.cmake)
include(cmake/dependencies.cmake)

foreach(part base proto files snapshot vmm guest-init pool client emulated-host forkd tools bench)
  add_subdirectory(${part})
endforeach()
include(cmake/install.cmake)
include(cmake/layers.cmake)

if(FORKD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/unity.cmake)
