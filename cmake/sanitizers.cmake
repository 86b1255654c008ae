# Builds with sanitizers. docs/testing.md says how to use them.
if(NOT FORKD_SANITIZE)
  return()
endif()

# Fortified calls go past the sanitizers' own checks.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -fno-omit-frame-pointer")
add_compile_options(-fsanitize=${FORKD_SANITIZE} -fno-sanitize-recover=all)
add_link_options(-fsanitize=${FORKD_SANITIZE})
