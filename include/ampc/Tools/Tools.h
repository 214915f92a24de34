// The command-line tools live in libampc, so that one copy of LLVM serves all.

#ifndef AMPC_TOOLS_TOOLS_H
#define AMPC_TOOLS_TOOLS_H

#include "ampc-c/ampc.h"

extern "C" {
AMPC_API int ampc_opt_main(int argc, char **argv);
AMPC_API int ampc_run_main(int argc, char **argv);
AMPC_API int ampc_translate_main(int argc, char **argv);
}

#endif // AMPC_TOOLS_TOOLS_H
