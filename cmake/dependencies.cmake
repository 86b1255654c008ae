find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Protobuf REQUIRED)
find_package(Boost 1.81 REQUIRED COMPONENTS json)
# Linked statically, since each shared library adds to the start of every forkctl.
block(SCOPE_FOR VARIABLES)
  set(Boost_USE_STATIC_LIBS ON)
  find_package(Boost 1.81 REQUIRED COMPONENTS url)
endblock()
find_package(spdlog REQUIRED)
find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(tomlplusplus REQUIRED)
# Only its header is needed: the HTTP client loads the library on first use.
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)

# These are linked by name, so that a static program gets the archive and any other the shared library.
foreach(library protobuf-lite libzstd libxxhash liburing libseccomp)
  pkg_check_modules(found_${library} REQUIRED ${library})
endforeach()
