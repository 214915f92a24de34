# What `cmake --install` copies. All of it can be moved anywhere. The wheel holds
# the runtime and openmp components.

include(CMakePackageConfigHelpers)

set(tools amp-opt amp-run amp-translate)
set_target_properties(ampc-cpu PROPERTIES INSTALL_RPATH $ORIGIN)
set_target_properties(${tools} PROPERTIES INSTALL_RPATH $ORIGIN/../lib)

install(TARGETS ampc EXPORT ampc DESTINATION lib COMPONENT runtime
        INCLUDES DESTINATION include)
install(TARGETS ampc-cpu ampc-cuda DESTINATION lib COMPONENT runtime)
install(TARGETS ${tools} DESTINATION bin COMPONENT runtime)
file(REAL_PATH ${AMPC_DNNL_LIBRARY} onednn)
install(FILES ${onednn} DESTINATION lib RENAME libdnnl.so.3 COMPONENT runtime)

# For amp-run, on a host that has no libgomp. The copy keeps its soname, so a
# process that has loaded PyTorch's uses that one. It is installed only on
# request, as in a shared prefix it would hide the system's.
execute_process(OUTPUT_VARIABLE openmp OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libgomp.so.1)
get_filename_component(openmp ${openmp} REALPATH)
install(FILES ${openmp} DESTINATION lib RENAME libgomp.so.1 COMPONENT openmp
        EXCLUDE_FROM_ALL)

install(DIRECTORY include/ampc-c DESTINATION include COMPONENT headers)
install(EXPORT ampc NAMESPACE ampc:: FILE ampc-config.cmake
        DESTINATION lib/cmake/ampc COMPONENT headers)
# Functions are only ever added, so any later release serves.
write_basic_package_version_file(ampc-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ampc-config-version.cmake
        DESTINATION lib/cmake/ampc COMPONENT headers)
