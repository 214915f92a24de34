ampc_compiler_library(ampc-tools Opt.cpp SourceText.cpp Translate.cpp)
ampc_plain_library(ampc-run
  Run/DataFile.cpp
  Run/Dataset.cpp
  Run/Feed.cpp
  Run/Place.cpp
  Run/Progress.cpp
  Run/Run.cpp
  Run/Session.cpp)
