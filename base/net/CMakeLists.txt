add_library(forkd_net STATIC address.cc own_addresses.cc tcp.cc)
target_link_libraries(forkd_net PUBLIC forkd_base)
