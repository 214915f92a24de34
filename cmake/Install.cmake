# What `cmake --install` copies. All of it can be moved anywhere. The wheel holds
# the runtime component.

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

install(DIRECTORY include/ampc-c DESTINATION include COMPONENT headers)
install(EXPORT ampc NAMESPACE ampc:: FILE ampc-config.cmake
        DESTINATION lib/cmake/ampc COMPONENT headers)
# Functions are only ever added, so any later release serves.
write_basic_package_version_file(ampc-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ampc-config-version.cmake
        DESTINATION lib/cmake/ampc COMPONENT headers)
