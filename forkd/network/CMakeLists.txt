# What needs no event loop. The builder uses it too.
add_library(forkd_network_policy STATIC policy.cc settings.cc)
target_link_libraries(forkd_network_policy PUBLIC forkd_net)

add_library(forkd_network_io STATIC flow.cc host_network.cc)
target_link_libraries(forkd_network_io PUBLIC forkd_network_policy forkd_pool PRIVATE forkd_base64)

# These call into the daemon, so they are linked as part of it.
add_library(forkd_network OBJECT ../relay/port_relay.cc service.cc)
target_link_libraries(forkd_network PUBLIC forkd_network_io)
