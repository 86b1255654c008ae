find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(Protobuf REQUIRED)
find_package(Boost 1.81 REQUIRED COMPONENTS json)
find_package(spdlog REQUIRED)
find_package(benchmark REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(tomlplusplus REQUIRED)
# Only for its header: forkctl loads it when it talks to a registry.
find_package(CURL REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto SSL)

# These are linked by name, so that a static program gets the archive and any other the shared library.
foreach(library protobuf-lite libzstd libxxhash liburing libseccomp)
  pkg_check_modules(found_${library} REQUIRED ${library})
endforeach()
