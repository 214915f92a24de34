// The passes that lower kernels. Each changes only the nested module
// @"amp:code".

#ifndef AMPC_CODEGEN_PASSES_TD
#define AMPC_CODEGEN_PASSES_TD

include "mlir/Pass/PassBase.td"

defvar ScheduleDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::math::MathDialect",
                           "::mlir::memref::MemRefDialect",
                           "::mlir::scf::SCFDialect",
                           "::mlir::vector::VectorDialect"];
defvar LLVMDialects = ["::mlir::cf::ControlFlowDialect",
                       "::mlir::LLVM::LLVMDialect"];

def LowerToVector : Pass<"amp-lower-to-vector", "::mlir::ModuleOp"> {
  let summary = "Schedules each kernel as loops over vectors, for a CPU";
  let description = [{
    Afterwards the nested module `@"amp:code"` has a function for each kernel,
    which takes the buffers and then the bounds of one worker's tile. Its
    attributes say whether workers may split the rows and the columns. Each
    value is computed in the outermost loop that can hold it.

    ```mlir
    amp.kernel @negate columns 64 (%x: memref<?xf32>, %y: memref<?xf32>) {
      %0 = amp.get %x[row * 64 + col] : memref<?xf32>
      %1 = arith.negf %0 : f32
      amp.put %1, %y[row * 64 + col] : memref<?xf32>
    }
    ```

    gives

    ```mlir
    scf.for %row = %rowBegin to %rowEnd step %c1 : i64 {
      scf.for %col = %columnBegin to %columnEnd step %c32 : i64 {
        %0 = vector.load %x[%i] : memref<?xf32>, vector<32xf32>
        %1 = arith.negf %0 : vector<32xf32>
        vector.store %1, %y[%i] : memref<?xf32>, vector<32xf32>
      }
    }
    ```
  }];
  let options = [
    Option<"registerBits", "register-bits", "unsigned", "0",
           "The size of a vector register; by default, the host's">
  ];
  let dependentDialects = ScheduleDialects # ["::mlir::func::FuncDialect"];
}

def LowerToGPU : Pass<"amp-lower-to-gpu", "::mlir::ModuleOp"> {
  let summary = "Schedules each kernel over a grid of threads";
  let description = [{
    Afterwards the `gpu.module` `@"amp:code"` has a `gpu.func` for each kernel,
    which takes the buffers and then the launch's rows, columns and block rows.
    Its attributes give the block's size and its share of the work. A batch has
    one function for all its kernels, which finds those arguments in a table. No
    kernel uses an atomic operation.

    ```mlir
    %sum = amp.row_reduce sum %value : f32
    ```

    becomes a sum within each thread, and then steps such as

    ```mlir
    %other, %valid = gpu.shuffle xor %partial, %c16, %c32 : f32
    %next = arith.addf %partial, %other : f32
    ```
  }];
  let options = [
    Option<"target", "target", "::ampc::Target", "::ampc::Target{80}",
           "sm_80, sm_89 or sm_90">
  ];
  let dependentDialects = ScheduleDialects # ["::mlir::gpu::GPUDialect"];
}

def LowerMath : Pass<"amp-lower-math", "::mlir::ModuleOp"> {
  let summary = "Expands the arithmetic that would call a library or trap";
  let description = [{
    Afterwards no lowered kernel holds a transcendental function, an integer
    division that can trap, or a shift with an undefined result.

    ```mlir
    %r = arith.remsi %a, %b : i32
    ```

    becomes

    ```mlir
    %safe = arith.select %isZeroOrMinusOne, %c1, %b : i32
    %r = arith.remsi %a, %safe : i32
    ```
  }];
}

def LowerToLLVM : Pass<"amp-lower-to-llvm", "::mlir::ModuleOp"> {
  let summary = "Converts CPU kernels to the LLVM dialect";
  let description = [{
    Afterwards `@"amp:code"` holds only the LLVM dialect, with 16-bit floats
    kept as `i16`. Each function takes an array of buffers and a tile.

    ```mlir
    func.func @negate(%x: memref<?xf32>, %y: memref<?xf32>, %rowBegin: i64, ...)
    ```

    becomes

    ```mlir
    llvm.func @negate(%buffers: !llvm.ptr, %tile: !llvm.ptr)
    ```
  }];
  let options = [
    Option<"nativeBF16", "native-bf16", "bool", "true",
           "Round to bf16 with the host's instruction, if it has one">
  ];
  let dependentDialects = LLVMDialects;
}

def LowerToNVVM : Pass<"amp-lower-to-nvvm", "::mlir::ModuleOp"> {
  let summary = "Converts GPU kernels to the LLVM and NVVM dialects";
  let description = [{
    Afterwards `@"amp:code"` is a plain module that holds only those dialects
    and needs no libdevice. Buffers are bare pointers, and names are valid PTX.

    ```mlir
    gpu.func @negate(%x: memref<?xf32>, %y: memref<?xf32>, %rows: i64, ...) kernel
    ```

    becomes

    ```mlir
    llvm.func @amp0_negate(%x: !llvm.ptr, %y: !llvm.ptr, %rows: i64, ...)
        attributes {nvvm.kernel}
    ```
  }];
  let dependentDialects = LLVMDialects # ["::mlir::NVVM::NVVMDialect"];
}

#endif // AMPC_CODEGEN_PASSES_TD
