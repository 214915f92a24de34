foreach(source allocation.cpp checkpoint.cpp compile.c fatal.cpp
               misuse.cpp overflow.cpp policy.cpp probe.cpp ranks.cpp
               region.cpp schedule.cpp state.cpp status.cpp)
  cmake_path(GET source STEM name)
  add_executable(test-capi-${name} ${source})
  target_link_libraries(test-capi-${name} PRIVATE ampc)
  add_dependencies(test-capi-${name} ampc-cpu)
endforeach()
