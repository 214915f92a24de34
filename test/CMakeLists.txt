configure_file(lit.site.cfg.py.in lit.site.cfg.py @ONLY)
add_subdirectory(Simulator)
add_subdirectory(Runtime/CPU)
add_subdirectory(CAPI)
add_subdirectory(Runtime/CUDA)
add_subdirectory(Runtime/Cudnn)
add_subdirectory(Fuzz)

# The benchmark builds this itself. Here it is for clang-tidy and clangd.
add_library(peak-sources OBJECT EXCLUDE_FROM_ALL
  ${PROJECT_SOURCE_DIR}/python/benchmarks/peak.c)
