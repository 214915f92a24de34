// Work that is captured once, and then launched whole or not at all.

#ifndef AMPC_LIB_RUNTIME_CUDA_GRAPH_H
#define AMPC_LIB_RUNTIME_CUDA_GRAPH_H

#include "Card.h"

namespace ampc::runtime::cuda {

/// Makes a graph of what `queue` puts on `card.capturing`, and runs none of it.
/// After a failure that stream can capture again. Gives null if the card uses
/// no graphs, as happens once a library has made a call that cannot be
/// captured.
Owned<CUgraphExec> captureGraph(Card &card, const std::function<void()> &queue);

} // namespace ampc::runtime::cuda

#endif // AMPC_LIB_RUNTIME_CUDA_GRAPH_H
