add_subdirectory(builder)
add_subdirectory(forkctl)
