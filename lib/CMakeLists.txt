add_subdirectory(Support)
add_subdirectory(Dialect)
add_subdirectory(Analysis)
add_subdirectory(Transforms)
add_subdirectory(Codegen)
add_subdirectory(Runtime)
add_subdirectory(Storage)
add_subdirectory(JIT)
add_subdirectory(CAPI)
add_subdirectory(Tools)

# One library holds the only copy of LLVM; the tools are thin mains over it.
get_property(parts GLOBAL PROPERTY AMPC_PARTS)
add_library(ampc SHARED Portability.cpp)
target_link_libraries(ampc PRIVATE ${parts} ${AMPC_LLVM_ARCHIVES}
                      -l:libzstd.a -l:libz.a ${CMAKE_DL_LIBS})
# The build ID is the version of the machine code in the disk cache.
target_link_options(ampc PRIVATE LINKER:--build-id=sha1
  LINKER:--gc-sections LINKER:--icf=all LINKER:--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(ampc PROPERTIES LINKER_LANGUAGE CXX
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
