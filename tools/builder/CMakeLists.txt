add_library(forkd_builder STATIC builder.cc)
target_link_libraries(forkd_builder PUBLIC forkd_client PRIVATE forkd_image)
