// The f32 arithmetic of one time step of each recurrent cell, in both
// directions. Every tensor is [batch, unit].

#ifndef AMPC_LIB_DIALECT_RULES_CELLS_H
#define AMPC_LIB_DIALECT_RULES_CELLS_H

#include "ampc/Dialect/Builders/TensorBuilder.h"

namespace ampc {

using Gates = llvm::SmallVector<Tensor, 4>;

/// A tensor for each gate, on the side of the input and of the hidden state.
struct GateTerms {
  Gates input, hidden;
};

/// Adds up a cell's input terms and hidden terms. The cell needs only these
/// sums, so only they are saved for the backward pass.
Gates sumTerms(Cell cell, const GateTerms &terms);

/// `memory` is the state that a cell reads unit by unit: an LSTM's cell state,
/// or a GRU's hidden state. A plain cell has none.
struct CellState {
  Tensor hidden, memory;
};

CellState advance(Cell cell, const Gates &sums, Tensor memory);

struct CellGradients {
  GateTerms terms;
  Tensor memory;
};

/// The backward pass of `advance` and `sumTerms`. Only for an LSTM does
/// `gradient` have a `memory` apart from its `hidden`.
CellGradients retreat(Cell cell, const Gates &sums, Tensor memory,
                      CellState gradient);

} // namespace ampc

#endif // AMPC_LIB_DIALECT_RULES_CELLS_H
