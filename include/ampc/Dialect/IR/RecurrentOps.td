// Recurrent layers, and the counted loops that they become.

def Amp_RnnOp : Amp_InputOp<"rnn",
    [Pure, HasGradient, HasDecomposition, Amp_MatrixOp, AttrSizedOperandSegments,
     AllElementTypesMatch<["input", "input_weight", "hidden_weight"]>]> {
  let summary = "One direction of one layer of an LSTM, a GRU or a plain RNN";
  let description = [{
    The cell is `lstm`, `gru`, `tanh` or `relu`. Its formulas, its weights and
    the order of its gates are PyTorch's. `input` and `output` are
    `[time, batch, feature]`. The states are `[batch, feature]`: the hidden
    state, and for an LSTM the cell state. The results after `output` are their
    final values. An LSTM's `projection` maps each new hidden state to its own
    width.

    With `lengths`, each sequence ends at its own length. Beyond that its input
    is ignored, its output is zero and its states stand still. `reverse` runs
    from the end of each sequence to its start, and `pinned` keeps the op in f32.

    ```mlir
    %y, %h, %c = amp.rnn lstm %x, %wi, %wh from (%h0, %c0) lengths %n
        : (tensor<50x4x16xf32>, tensor<32x16xf32>, tensor<32x8xf32>,
           tensor<4x8xf32>, tensor<4x8xf32>, tensor<4xi64>)
        -> (tensor<50x4x8xf32>, tensor<4x8xf32>, tensor<4x8xf32>)
    ```
  }];
  let arguments = (ins Amp_Cell:$cell, Amp_FloatTensor:$input,
                       Amp_FloatTensor:$input_weight,
                       Amp_FloatTensor:$hidden_weight,
                       Optional<Amp_FloatTensor>:$projection,
                       Optional<Amp_WideTensor>:$input_bias,
                       Optional<Amp_WideTensor>:$hidden_bias,
                       Variadic<Amp_WideTensor>:$initial_states,
                       Optional<Amp_IndexTensor>:$lengths,
                       UnitAttr:$reverse, UnitAttr:$pinned);
  let results = (outs Amp_FloatTensor:$output,
                      Variadic<Amp_WideTensor>:$final_states);
  let assemblyFormat = [{
    $cell $input `,` $input_weight `,` $hidden_weight
    (`projection` $projection^)? (`input_bias` $input_bias^)?
    (`hidden_bias` $hidden_bias^)? `from` ` ` `(` $initial_states `)`
    (`lengths` $lengths^)? attr-dict `:` functional-type(operands, results)
  }];
  let extraClassDeclaration = [{
    unsigned getNumMatrixOperands() { return getProjection() ? 4 : 3; }
    /// How many blocks of rows each weight has.
    int64_t getNumGates() {
      return getCell() == Cell::LSTM ? 4 : getCell() == Cell::GRU ? 3 : 1;
    }
  }];
  let hasVerifier = 1;
}

def Amp_LoopOp : Amp_Op<"loop",
    [IsCommand,
    Pure, IsolatedFromAbove, SingleBlock, AttrSizedOperandSegments]> {
  let summary = "Internal: runs its body once for each position of some sequences";
  let description = [{
    The body's arguments are the carried values, one position of each sequence,
    and the invariants. It yields the next carried values, and then one position
    of each further result. `reverse` starts at the last position.

    The result for a carried value is its last value, or with one more dimension
    its history. That has `count + 1` positions, in the sequences' order, so the
    initial value is the first of them, or with `reverse` the last. A position
    takes a multiple of 16 bytes, so that every iteration finds its operands aligned.

    ```mlir
    %sums = amp.loop 50 carry (%zeros) over (%x) with ()
        : (tensor<8xf32>, tensor<50x8xf32>) -> tensor<51x8xf32> {
    ^bb0(%sum: tensor<8xf32>, %term: tensor<8xf32>):
      %next = arith.addf %sum, %term : tensor<8xf32>
      amp.yield %next : tensor<8xf32>
    }
    ```
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntPositive]>:$count,
                       UnitAttr:$reverse, Variadic<Amp_Tensor>:$initial,
                       Variadic<Amp_Tensor>:$sequences,
                       Variadic<Amp_Tensor>:$invariants);
  let results = (outs Variadic<Amp_Tensor>:$outputs);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    $count (`reverse` $reverse^)? `carry` ` ` `(` $initial `)` `over` ` ` `(`
    $sequences `)` `with` ` ` `(` $invariants `)` attr-dict `:`
    functional-type(operands, results) $region
  }];
  let extraClassDeclaration = [{
    /// The bytes that divide the size of a position.
    static constexpr int64_t kAlignment = 16;
    /// Whether a result is only the last of a carried value, so that each iteration
    /// overwrites it.
    bool isOverwritten(unsigned result) {
      return result < getInitial().size() &&
             getResult(result).getType() == getInitial()[result].getType();
    }
  }];
  let hasRegionVerifier = 1;
}

def Amp_YieldOp : Amp_Op<"yield", [LegalizedPhase, FusedPhase,
    Pure, Terminator, HasParent<"LoopOp">]> {
  let summary = "Internal: ends an iteration of `amp.loop`";
  let arguments = (ins Variadic<Amp_Tensor>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
  let extraClassDeclaration = [{
    /// The key of a place that is where the loop keeps one of these values.
    static constexpr ::llvm::StringLiteral kPlace = "yield";
  }];
}

def Amp_JoinOp : Amp_Op<"join",
    [LegalizedPhase,
    Pure, SameTypeOperands, SameOperandsAndResultElementType]> {
  let summary = "Internal: equal matrices side by side, for a loop to yield";
  let description = [{
    It gives what `amp.concat` would. But its kernel has a point for each element
    of one piece, and writes all the pieces there, so they share their work.

    ```mlir
    %gates = amp.join %a, %b : tensor<4x8xf32>, tensor<4x8xf32> -> tensor<4x16xf32>
    ```
  }];
  let arguments = (ins Variadic<Amp_Tensor>:$pieces);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = "$pieces attr-dict `:` type($pieces) `->` type($result)";
  let hasVerifier = 1;
}
