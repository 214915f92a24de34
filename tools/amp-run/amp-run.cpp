#include "ampc/Tools/Tools.h"

int main(int argc, char **argv) { return ampc_run_main(argc, argv); }
