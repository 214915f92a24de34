ampc_plain_library(ampc-support FatalErrors.cpp)
