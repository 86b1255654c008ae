find_package(Catch2 2.13 REQUIRED)

add_library(forkd_test_support STATIC support/main.cc)
target_link_libraries(forkd_test_support PUBLIC forkd_base Catch2::Catch2)
# Tests spend their time in the product, and compile in half the time without optimisation.
target_compile_options(forkd_test_support PUBLIC -O0 -U_FORTIFY_SOURCE)

# forkd_test(NAME LABEL label SOURCES file... [LIBRARIES target...] [PROGRAMS target...])
#
# Builds bin/NAME. CTest runs its cases as one test, and those tagged [.long] as a second with the label `long`.
function(forkd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;LIBRARIES;PROGRAMS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE forkd_test_support ${arg_LIBRARIES})
  if(arg_PROGRAMS)
    add_dependencies(${name} ${arg_PROGRAMS})
  endif()
  add_test(NAME ${name} COMMAND ${name} --warn NoAssertions --durations yes)
  add_test(NAME ${name}_long COMMAND ${name} [long] --warn NoAssertions --durations yes)
  set_tests_properties(${name} PROPERTIES LABELS ${arg_LABEL} TIMEOUT 1200)
  set_tests_properties(${name}_long PROPERTIES LABELS long TIMEOUT 7200)
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
