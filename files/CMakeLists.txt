# What the agent, the daemon and the client share of proto/files.proto.
add_library(forkd_files STATIC folder_walk.cc items.cc local_file.cc tree_reader.cc tree_writer.cc)
target_link_libraries(forkd_files PUBLIC forkd_proto)
