// Fused kernels: a scalar body plus indexing, which every target shares.

defvar Amp_StoredTypes = [F32, F16, BF16, F8E4M3FN, F8E5M2, I64, I32, I8];
def Amp_Buffer : MemRefRankOf<Amp_StoredTypes, [1]>;
def Amp_Element : AnyTypeOf<Amp_StoredTypes>;
defvar InKernel = HasParent<"KernelOp">;

def Amp_KernelOp : Amp_Op<"kernel",
    [Symbol, InModule, IsolatedFromAbove, SingleBlock, NoTerminator]> {
  let summary = "Internal: what happens at one point of a grid of rows and columns";
  let description = [{
    The body holds scalar `arith` and `math` ops and the ops that follow. Its
    arithmetic is f32, integer, or for an update rule's scalars f64. 16-bit values
    are only read, written and converted, and booleans are stored as i8. The
    launch gives the number of rows, and that of columns too if the kernel does
    not fix it. A kernel that reduces rows or sums columns fixes it, or bounds it
    by `most_columns`.

    The arguments are buffers, and then any i64 *scalars*, which the launch gives.
    With `most_columns`, the columns are the first scalar times
    `column_multiple`.

    Writes come last in the body. In a kernel with no row reduction, a buffer
    that is written may also be one that is read at the same index.

    ```mlir
    amp.kernel @center columns 384 (%x: memref<?xbf16>, %y: memref<?xf32>) {
      %narrow = amp.get %x[row * 384 + col] : memref<?xbf16>
      %wide = arith.extf %narrow : bf16 to f32
      %largest = amp.row_reduce max %wide : f32
      %centered = arith.subf %wide, %largest : f32
      amp.put %centered, %y[row * 384 + col] : memref<?xf32>
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
      OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$columns,
      DefaultValuedOptionalAttr<I64Attr, "0">:$most_columns,
      DefaultValuedOptionalAttr<I64Attr, "1">:$column_multiple);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::Block::BlockArgListType getBuffers();
    ::mlir::Block::BlockArgListType getScalars();
  }];
}

// `index` maps (row, col)[symbols] to one number; the symbols are i64 values.
defvar Indexing = (ins AffineMapAttr:$index, Variadic<I64>:$symbols);

class ElementOfBuffer<string value> : TypesMatchWith<
    "the value has the buffer's element type", "buffer", value,
    "::llvm::cast<::mlir::MemRefType>($_self).getElementType()">;

def Amp_GetOp : Amp_Op<"get",
    [InKernel, AttrSizedOperandSegments, ElementOfBuffer<"result">]> {
  let summary = "Internal: reads one element";
  let description = [{
    Where `guard` is false, the index may be out of range and the result is
    zero.

    ```mlir
    %v = amp.get %table[s0 * 384 + col](%token) if %inside : memref<?xf32>
    ```
  }];
  let arguments = !con((ins Arg<Amp_Buffer, "", [MemRead]>:$buffer), Indexing,
                       (ins Optional<I1>:$guard));
  let results = (outs Amp_Element:$result);
  let assemblyFormat = [{
    $buffer `` custom<Index>($index, $symbols) (`if` $guard^)? attr-dict `:`
    type($buffer)
  }];
  let hasVerifier = 1;
}

def Amp_PositionOp : Amp_Op<"position", [Pure, InKernel]> {
  let summary = "Internal: an index as a number";
  let arguments = Indexing;
  let results = (outs I64:$result);
  let assemblyFormat = "custom<Index>($index, $symbols) attr-dict";
  let hasVerifier = 1;
}

def Amp_RowReduceOp : Amp_Op<"row_reduce",
    [Pure, InKernel, SameOperandsAndResultType]> {
  let summary = "Internal: combines a value over all the columns of this row";
  let arguments = (ins Amp_Combiner:$combiner, AnyTypeOf<[F32, I64, I32]>:$value);
  let results = (outs AnyTypeOf<[F32, I64, I32]>:$result);
  let assemblyFormat = "$combiner $value attr-dict `:` type($value)";
}

class Amp_WriteOp<string mnemonic>
    : Amp_Op<mnemonic, [InKernel, ElementOfBuffer<"value">]> {
  let arguments = !con((ins Amp_Element:$value, Amp_Buffer:$buffer), Indexing);
  let assemblyFormat = [{
    $value `,` $buffer `` custom<Index>($index, $symbols) attr-dict `:`
    type($buffer)
  }];
  let hasVerifier = 1;
}

def Amp_PutOp : Amp_WriteOp<"put"> {
  let summary = "Internal: writes one element";
  let description = [{
    If the index does not depend on the column, neither does the value, and it
    is written once for the row.
  }];
}

def Amp_AddToOp : Amp_WriteOp<"add_to"> {
  let summary = "Internal: adds to one element, row after row";
  let description = [{
    Different rows may name one element, and different columns never do. So the
    columns may run in parallel, each through its rows in order. `by` names
    another operation than the sum.

    ```mlir
    amp.add_to %v, %y[s0 * 384 + col](%node) by max : memref<?xf32>
    ```
  }];
  let arguments = !con((ins Amp_Element:$value, Amp_Buffer:$buffer), Indexing,
      (ins DefaultValuedAttr<Amp_ScatterKind,
                             "::ampc::ScatterKind::Sum">:$kind));
  let assemblyFormat = [{
    $value `,` $buffer `` custom<Index>($index, $symbols) (`by` $kind^)?
    attr-dict `:` type($buffer)
  }];
}

def Amp_ColumnSumOp : Amp_Op<"column_sum",
    [InKernel, ElementOfBuffer<"value">]> {
  let summary = "Internal: sums an f32 value over each block of rows";
  let description = [{
    Sets `buffer[block * columns + col]`, where `block` is the row divided by
    the launch's `block_rows`.
  }];
  let arguments = (ins F32:$value, Amp_Buffer:$buffer);
  let assemblyFormat = "$value `,` $buffer attr-dict `:` type($buffer)";
}

def Amp_LaunchOp : Amp_Op<"launch",
    [FusedPhase,
    Pure, UsesSymbols, AttrSizedOperandSegments]> {
  let summary = "Internal: runs a kernel";
  let description = [{
    The kernel's buffers are the inputs and then the results. The first result
    starts as a copy of `base`, if there is one. `scalars` are the kernel's other
    arguments.

    ```mlir
    %y = amp.launch @center [1024, 384] (%x)
        : (tensor<1024x384xbf16>) -> tensor<1024x384xf32>
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, I64Attr:$rows,
                       I64Attr:$columns,
                       DefaultValuedOptionalAttr<I64Attr, "1">:$block_rows,
                       Variadic<Amp_Tensor>:$inputs, Optional<Amp_Tensor>:$base,
                       DefaultValuedOptionalAttr<DenseI64ArrayAttr, "{}">:$scalars);
  let results = (outs Variadic<Amp_Tensor>:$outputs);
  let assemblyFormat = [{
    $kernel ` ` `[` $rows `,` $columns `]` ` ` `(` $inputs `)` (`onto` $base^)?
    attr-dict `:` functional-type(operands, results)
  }];
}

def Amp_StridedOp : Amp_Op<"strided", [FusedPhase,
    Pure]> {
  let summary = "Internal: a view of a stored tensor, for a library call to read";
  let description = [{
    The offset and strides count elements of the row-major source. For the
    right operand of an `amp.matmul` on the CPU, a view of an f32 source may be
    16-bit: the product rounds the elements as it packs them.

    ```mlir
    %t = amp.strided %w offset 0 strides [1, 8] : tensor<4x8xf32> -> tensor<8x4xf32>
    ```
  }];
  let arguments = (ins Amp_Tensor:$source, I64Attr:$offset,
                       DenseI64ArrayAttr:$strides);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = [{
    $source `offset` $offset `strides` $strides attr-dict `:` type($source) `->`
    type($result)
  }];
  let hasVerifier = 1;
}
