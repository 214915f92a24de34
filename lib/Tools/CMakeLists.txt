ampc_compiler_library(ampc-tools Opt.cpp Translate.cpp)
ampc_plain_library(ampc-run
  Run/Feed.cpp
  Run/Progress.cpp
  Run/Run.cpp
  Run/Session.cpp)
