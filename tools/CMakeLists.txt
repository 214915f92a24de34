foreach(tool amp-opt amp-run amp-translate)
  add_executable(${tool} ${tool}/${tool}.cpp)
  target_link_libraries(${tool} PRIVATE ampc)
endforeach()
