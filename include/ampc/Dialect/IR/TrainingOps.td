// State, optimizers, and the ops that carry a step from gradients to an update.

defvar InModule = HasParent<"::mlir::ModuleOp">;

def Amp_StateOp : Amp_InputOp<"state", [Symbol, InModule, UsesSymbols]> {
  let summary = "A named tensor that lasts from step to step";
  let description = [{
    Input IR declares `parameter` and `buffer` states, and the `moment` and
    `hyperparameter` states of a custom optimizer; passes add the
    others. A parameter is trained by the optimizer that it names, and is frozen
    if it names none. A state starts as its initial value, or as zeros, unless
    the host binds or writes it.

    ```mlir
    amp.state parameter @weight trained_by @adam : tensor<4x8xf32>
    amp.state buffer @seen : tensor<i64> = dense<0> : tensor<i64>
    ```
  }];
  let arguments = (ins Amp_Role:$role, SymbolNameAttr:$sym_name,
                       TypeAttrOf<Amp_Tensor>:$type,
                       OptionalAttr<FlatSymbolRefAttr>:$optimizer,
                       OptionalAttr<ElementsAttr>:$initial);
  let assemblyFormat = [{
    $role $sym_name (`trained_by` $optimizer^)? attr-dict `:` $type
    (`=` $initial^)?
  }];
  let hasVerifier = 1;
}

def Amp_LoadOp : Amp_InputOp<"load", [LegalizedPhase, FusedPhase,
    Pure, UsesSymbols]> {
  let summary = "The value that a state had when the step began";
  let description = [{
    ```mlir
    %w = amp.load @weight : tensor<4x8xf32>
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$state);
  let results = (outs Amp_Tensor:$result);
  let assemblyFormat = "$state attr-dict `:` type($result)";
}

def Amp_StoreOp : Amp_InputOp<"store", [LegalizedPhase, FusedPhase,
    UsesSymbols]> {
  let summary = "Gives a state its value for the next step";
  let description = [{
    No load of the same step sees the store, wherever it stands. Input IR may
    store each buffer once, and the store commits only if the update does.

    ```mlir
    amp.store @seen, %next : tensor<i64>
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$state, Amp_Tensor:$value);
  let assemblyFormat = "$state `,` $value attr-dict `:` type($value)";
}

def Amp_OptimizerOp : Amp_InputOp<"optimizer", [Symbol, InModule, UsesSymbols]> {
  let summary = "An update rule for one group of parameters";
  let description = [{
    The rules are those of `torch.optim`. Each number is the initial value of a
    hyperparameter state, such as `adam:lr`, which the host may change between
    steps. SGD and RMSprop keep a momentum buffer only if they have a
    `momentum`. An absent `weight_decay` is none, for AdamW too.

    ```mlir
    amp.optimizer @adam adamw {lr = 1.0e-3, weight_decay = 0.1}
    amp.optimizer @plain sgd {lr = 0.1, momentum = 0.9, nesterov}
    amp.optimizer @rms rmsprop {lr = 0.01, alpha = 0.9, centered}
    ```

    A `custom` optimizer has no settings, and names a private function as its
    rule. Each argument of that is the unscaled, clipped f32 gradient of one
    parameter, or zeros if the loss does not depend on it. The rule loads any
    state, and stores its parameters and moments. As with the other rules, the
    stores count only if the update is applied.

    ```mlir
    amp.optimizer @signs custom rule @signs_step
    func.func private @signs_step(%g: tensor<8xf32> {amp.gradient_of = @w}) { ... }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, Amp_Algorithm:$algorithm,
                       OptionalAttr<FlatSymbolRefAttr>:$rule,
                       OptionalAttr<F64Attr>:$lr, OptionalAttr<F64Attr>:$weight_decay,
                       OptionalAttr<F64Attr>:$momentum,
                       OptionalAttr<F64Attr>:$dampening, UnitAttr:$nesterov,
                       DefaultValuedOptionalAttr<F64Attr, "0.9">:$beta1,
                       DefaultValuedOptionalAttr<F64Attr, "0.999">:$beta2,
                       DefaultValuedOptionalAttr<F64Attr, "1e-8">:$eps,
                       DefaultValuedOptionalAttr<F64Attr, "0.99">:$alpha,
                       UnitAttr:$amsgrad, UnitAttr:$centered,
                       UnitAttr:$maximize);
  let assemblyFormat = "$sym_name $algorithm (`rule` $rule^)? attr-dict";
  let hasVerifier = 1;
}

def Amp_LossScaleOp : Amp_InputOp<"loss_scale", [InModule]> {
  let summary = "How the loss is scaled";
  let description = [{
    The scale is `fixed`, or else dynamic: it shrinks when a gradient overflows,
    grows after `growth_interval` applied updates in a row, and stays between
    `min` and `max`. Without this op, the scale is dynamic when the step uses
    f16, and one otherwise.

    ```mlir
    amp.loss_scale {init = 1024.0, growth_interval = 100}
    amp.loss_scale {fixed = 128.0}
    ```
  }];
  let arguments = (ins OptionalAttr<F64Attr>:$fixed,
      DefaultValuedOptionalAttr<F64Attr, "65536.0">:$init,
      DefaultValuedOptionalAttr<F64Attr, "2.0">:$growth_factor,
      DefaultValuedOptionalAttr<F64Attr, "0.5">:$backoff_factor,
      DefaultValuedOptionalAttr<I64Attr, "2000">:$growth_interval,
      DefaultValuedOptionalAttr<F64Attr, "0.00006103515625">:$min,
      DefaultValuedOptionalAttr<F64Attr, "16777216.0">:$max);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Amp_TrainingOp : Amp_InputOp<"training", [InModule]> {
  let summary = "Accumulation and clipping";
  let description = [{
    Every `accumulate`-th step updates, with the mean gradient. Its norm over
    all parameters is clipped to `max_grad_norm`, in unscaled units.

    ```mlir
    amp.training {accumulate = 4, max_grad_norm = 1.0}
    ```
  }];
  let arguments = (ins
      DefaultValuedOptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">
          :$accumulate,
      OptionalAttr<F64Attr>:$max_grad_norm);
  let assemblyFormat = "attr-dict";
  let hasVerifier = 1;
}

def Amp_AssertOp : Amp_InputOp<"assert"> {
  let summary = "Skips the update, with an error, unless every element is true";
  let description = [{
    ```mlir
    amp.assert %positive, "a width is negative" : tensor<16xi1>
    ```
  }];
  let arguments = (ins Amp_BoolTensor:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict `:` type($condition)";
}

def Amp_GivenGradientOp
    : Amp_InputOp<"given_gradient", [Pure, HasGradient, HasDecomposition,
                                AllTypesMatch<["source", "gradient"]>]> {
  let summary = "A term of the loss that is zero, and has a given gradient";
  let description = [{
    Hands the step a gradient that was computed elsewhere. A loss that is a sum
    of such terms makes a step that only checks, clips and updates.

    ```mlir
    %term = amp.given_gradient %w, %g : tensor<4x8xf32>
    ```
  }];
  let arguments = (ins Amp_WideTensor:$source, Amp_WideTensor:$gradient);
  let results = (outs Amp_ScalarOf<F32>:$result);
  let assemblyFormat = "$source `,` $gradient attr-dict `:` type($source)";
}

def Amp_SeedOp : Amp_Op<"seed", [Pure]> {
  let summary = "Internal: the loss's own gradient, which is one until scaled";
  let results = (outs Amp_ScalarOf<F32>:$result);
  let assemblyFormat = "attr-dict";
}

def Amp_UpdateOp : Amp_Op<"update", [UsesSymbols]> {
  let summary = "Internal: the optimizer's step, before it is expanded";
  let description = [{
    Takes one unscaled gradient for each parameter. `applied` says that the
    weights changed. `overflowed` says that they did not because a gradient was
    not finite although the loss was. A step that only accumulates is neither.
  }];
  let arguments = (ins Amp_ScalarOf<F32>:$loss, Amp_ScalarOf<F32>:$scale,
                       FlatSymbolRefArrayAttr:$parameters,
                       Variadic<Amp_WideTensor>:$gradients);
  let results = (outs Amp_ScalarOf<I1>:$applied, Amp_ScalarOf<I1>:$overflowed);
  let assemblyFormat = [{
    $parameters (`with` $gradients^)? `loss` $loss `scale` $scale attr-dict
    (`:` type($gradients)^)?
  }];
}

def Amp_PublishOp : Amp_Op<"publish", [IsCommand]> {
  let summary = "Internal: shows the step's status to the host";
  let description = [{
    The elements are the loss, the scale, the gradient norm, whether the update
    was applied, whether it was skipped, the fault, the `ampc_symptom`, and the
    scaler's count of clean updates. Fault `n` is the `n`-th of `faults`, counted
    from one.
  }];
  let arguments = (ins Amp_WideTensor:$status, StrArrayAttr:$faults);
  let assemblyFormat = "$status `faults` $faults attr-dict `:` type($status)";
  let hasVerifier = 1;
}
