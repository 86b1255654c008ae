add_library(forkd_builder STATIC
  boot.cc
  build_sandbox.cc
  builder.cc
  cache_keys.cc
  layers.cc
  recipe.cc
  recipe_table.cc
  secrets.cc
  startup.cc
  variables.cc)
target_link_libraries(forkd_builder PUBLIC forkd_client PRIVATE forkd_image forkd_network_policy forkd_toml_text)
