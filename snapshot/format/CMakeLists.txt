add_library(forkd_snapshot_format STATIC
  checked_file.cc
  chunk.cc
  disk_reader.cc
  index.cc
  layer.cc)
target_link_libraries(forkd_snapshot_format PUBLIC forkd_proto zstd xxhash)
