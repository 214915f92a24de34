// Sums and exchanges among the processes of a data-parallel run.

def Amp_SumRanksOp : Amp_InputOp<"sum_ranks", [Pure, SameOperandsAndResultType,
                                          HasGradient, HasDecomposition]> {
  let summary = "The sum of a tensor over all ranks";
  let description = [{
    Every rank must reach it, with the same shape. So must its gradient, which
    is such a sum too. With one rank, and in a replay, it is its operand.

    ```mlir
    %total = amp.sum_ranks %own : tensor<64xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source);
  let results = (outs Amp_WideTensor:$result);
  let assemblyFormat = "$source attr-dict `:` type($result)";
}

class Amp_SumPhaseOp<string mnemonic> : Amp_Op<mnemonic, [IsCommand,
    TypesMatchWith<"each result has its piece's type", "pieces", "sums",
                   "$_self", "llvm::equal">]> {
  let arguments = (ins Variadic<Amp_WideTensor>:$pieces);
  let results = (outs Variadic<Amp_WideTensor>:$sums);
  let builders = [OpBuilder<(ins "mlir::ValueRange":$pieces), [{
    build($_builder, $_state, pieces.getTypes(), pieces);
  }]>];
  let assemblyFormat = "$pieces attr-dict `:` type($pieces)";
}

def Amp_StartSumOp : Amp_SumPhaseOp<"start_sum"> {
  let summary = "Internal: has the host start to sum a bucket over all ranks";
  let description = [{
    The results lie one after another in memory. Only an `amp.finish_sum` may
    use them, since they change while later ops run.
  }];
}

def Amp_FinishSumOp : Amp_SumPhaseOp<"finish_sum"> {
  let summary = "Internal: waits for all the results of an `amp.start_sum`";
  let extraClassDeclaration = "StartSumOp getStart();";
  let hasVerifier = 1;
}

def Amp_StartExchangeOp : Amp_Op<"start_exchange", [IsCommand]> {
  let summary = "Internal: has the host start to exchange a bucket among ranks";
  let description = [{
    A whole tensor has a row for each rank, and a part is one such row.
    `reduce_scatter` takes whole f32 tensors, and gives this rank's part of each
    one's sum. `all_gather` takes parts, and gives whole tensors. Only an
    `amp.finish_exchange` may use the results.

    ```mlir
    %pending = amp.start_exchange reduce_scatter %g
        : (tensor<4x8xf32>) -> tensor<8xf32>
    ```
  }];
  let arguments = (ins Amp_Exchange:$kind, Variadic<Amp_FloatTensor>:$sources);
  let results = (outs Variadic<Amp_FloatTensor>:$pending);
  let assemblyFormat =
      "$kind $sources attr-dict `:` functional-type($sources, $pending)";
  let hasVerifier = 1;
}

def Amp_FinishExchangeOp : Amp_Op<"finish_exchange",
                                  [IsCommand, SameVariadicOperandSize]> {
  let summary = "Internal: waits for an `amp.start_exchange`";
  let description = [{
    It takes the sources too, which must stay as they are until then. Exchanges
    finish in the order in which they start.

    ```mlir
    %part = amp.finish_exchange %pending from %g
        : (tensor<8xf32>, tensor<4x8xf32>) -> tensor<8xf32>
    ```
  }];
  let arguments = (ins Variadic<Amp_FloatTensor>:$pending,
                       Variadic<Amp_FloatTensor>:$sources);
  let results = (outs Variadic<Amp_FloatTensor>:$received);
  let assemblyFormat = [{
    $pending `from` $sources attr-dict `:` functional-type(operands, $received)
  }];
  let extraClassDeclaration = "StartExchangeOp getStart();";
  let hasVerifier = 1;
}
