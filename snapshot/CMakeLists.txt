foreach(part format image store transfer)
  add_subdirectory(${part})
endforeach()
