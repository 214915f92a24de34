// Sums over the processes of a data-parallel run.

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
