add_subdirectory(emulated)
