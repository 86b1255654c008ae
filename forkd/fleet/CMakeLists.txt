add_library(forkd_fleet STATIC tls.cc)
target_link_libraries(forkd_fleet PUBLIC forkd_host forkd_http OpenSSL::SSL)

add_subdirectory(gateway)
add_subdirectory(node)
