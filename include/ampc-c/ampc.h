/* The C API of ampc: compile a training step written in the amp dialect, and
 * run it. docs/c-api.md walks through an example.
 *
 * A function that can fail returns an error, which the caller owns, or NULL on
 * success. A trainer belongs to one thread at a time. */

#ifndef AMPC_C_AMPC_H
#define AMPC_C_AMPC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define AMPC_API __attribute__((visibility("default")))

/* Rises when functions are added. Existing ones never change. */
#define AMPC_API_VERSION 9
AMPC_API uint32_t ampc_api_version(void);

/* Errors */

typedef struct ampc_error ampc_error;
AMPC_API const char *ampc_error_message(const ampc_error *error);
AMPC_API void ampc_error_destroy(ampc_error *error);

/* Tensors */

typedef enum ampc_type {
  AMPC_F32 = 0,
  AMPC_F16 = 1,
  AMPC_BF16 = 2,
  AMPC_I64 = 3,
  AMPC_I32 = 4,
  AMPC_BOOL = 5 /* one byte, 0 or 1 */
} ampc_type;

/* A dense row-major tensor in the memory of the trainer's device. On CUDA,
 * inputs and bound state must be aligned to 16 bytes. */
typedef struct ampc_tensor {
  void *data;
  ampc_type type;
  int32_t rank;
  const int64_t *shape;
} ampc_tensor;

typedef enum ampc_role {
  AMPC_ROLE_INPUT = 0,
  AMPC_ROLE_OUTPUT = 1,
  AMPC_ROLE_PARAMETER = 2,
  AMPC_ROLE_BUFFER = 3,
  AMPC_ROLE_MOMENT = 4,         /* the optimizer's state for one parameter */
  AMPC_ROLE_HYPERPARAMETER = 5, /* one f32, such as a learning rate */
  AMPC_ROLE_CONTROL = 6,        /* scaler, random counter, accumulation */
  AMPC_ROLE_CACHE = 7           /* derived from parameters; never saved */
} ampc_role;

/* Describes a tensor of a program, and lives as long as that program. */
typedef struct ampc_slot {
  const char *name;
  ampc_role role;
  ampc_type type;
  int32_t rank;
  const int64_t *shape;
  int32_t written; /* whether a step may change it */
} ampc_slot;

/* Compiling */

typedef struct ampc_program ampc_program;

/* Compiles `size` bytes of MLIR text or bytecode. `name` is the file name shown
 * in errors. `options` are those of --amp-pipeline, such as "target=cpu
 * dtype=f16". */
AMPC_API ampc_error *ampc_compile(const char *source, size_t size,
                                  const char *name, const char *options,
                                  ampc_program **program);

/* The pointer stays valid for as long as a trainer has the program loaded. */
AMPC_API void ampc_program_destroy(ampc_program *program);

/* Runs --amp-pipeline and prints the result. The option "stop-after=PASS"
 * shows an earlier stage. Free the text with ampc_text_destroy. */
AMPC_API ampc_error *ampc_lower(const char *source, size_t size,
                                const char *name, const char *options,
                                char **text);
AMPC_API void ampc_text_destroy(char *text);

/* The inputs in order, then the outputs in order, then the named state.
 * ampc_program_slot returns NULL for an index past the end. */
AMPC_API size_t ampc_program_slot_count(const ampc_program *program);
AMPC_API const ampc_slot *ampc_program_slot(const ampc_program *program,
                                            size_t index);
AMPC_API size_t ampc_program_arena_bytes(const ampc_program *program);

/* The name of a matrix op that the compiler gave 16-bit operands, or NULL for
 * an index past the last. */
AMPC_API const char *ampc_program_narrow_op(const ampc_program *program,
                                            size_t index);

/* Likewise, one that is FP8 or would be but for a repair. */
AMPC_API const char *ampc_program_fp8_op(const ampc_program *program,
                                         size_t index);

/* Where ampc_compile got the machine code of the program's kernels. */
typedef struct {
  size_t built, found_in_memory, found_on_disk;
} ampc_kernel_counts;

AMPC_API ampc_kernel_counts
ampc_program_kernel_counts(const ampc_program *program);

/* Training */

/* Holds named state and one arena on one device. Programs that run on the same
 * trainer, such as one for each batch shape, share both. */
typedef struct ampc_trainer ampc_trainer;

/* `device` is "cpu", "cuda" or "cuda:N". */
AMPC_API ampc_error *ampc_trainer_create(const char *device,
                                         ampc_trainer **trainer);
AMPC_API void ampc_trainer_destroy(ampc_trainer *trainer);

/* The `target` that makes the most of the trainer's device, such as "sm_90". It
 * lives as long as the trainer. */
AMPC_API const char *ampc_trainer_target(const ampc_trainer *trainer);

/* Sets the CUstream that later work is queued on, behind all earlier work. It
 * must stay valid until it is replaced. The default is NULL. */
AMPC_API ampc_error *ampc_trainer_set_stream(ampc_trainer *trainer,
                                             void *stream);

/* A source of device memory, such as a framework's pool. `allocate` gives
 * memory aligned to 256 bytes that work on the trainer's stream may use at
 * once, or NULL if there is none. `release` comes when no queued work uses the
 * memory any more. Each is called only from within a call on the trainer, and
 * must not make one. */
typedef struct ampc_allocator {
  void *context;
  void *(*allocate)(void *context, size_t bytes);
  void (*release)(void *context, void *memory);
} ampc_allocator;

/* Takes the arena, workspace, constants and unbound state of later loads from
 * `allocator`. Its functions must work until the trainer is destroyed. */
AMPC_API ampc_error *
ampc_trainer_set_allocator(ampc_trainer *trainer,
                           const ampc_allocator *allocator);

/* Makes the host's memory the named state, to be read and updated in place.
 * It may come before or after ampc_trainer_load, and again when memory moves.
 */
AMPC_API ampc_error *ampc_trainer_bind(ampc_trainer *trainer, const char *name,
                                       const ampc_tensor *tensor);

/* Does all the allocation that the program's steps need. State that is neither
 * bound nor known from an earlier program gets its declared initial value, or
 * zeros. If a library refuses a fused call, the program is compiled again
 * without it. ampc_trainer_unload releases the program's code, constants and
 * the caches that no other program uses; all other state stays. */
AMPC_API ampc_error *ampc_trainer_load(ampc_trainer *trainer,
                                       const ampc_program *program);
AMPC_API void ampc_trainer_unload(ampc_trainer *trainer,
                                  const ampc_program *program);

/* Says why a load or a step took a slower path, or gives NULL beyond the last
 * such reason. Each is listed once, and lasts as long as the trainer. */
AMPC_API const char *ampc_trainer_fallback(ampc_trainer *trainer, size_t index);

/* The option `memory-budget` that a loaded program runs with, or 0 if none. A
 * load sets one by itself if the program would not fit in the free memory. */
AMPC_API size_t ampc_trainer_memory_budget(ampc_trainer *trainer,
                                           const ampc_program *program);

/* Copy a whole named state from or to host memory, after all queued work.
 * Writing a hyperparameter takes it off its schedule. */
AMPC_API ampc_error *ampc_trainer_write(ampc_trainer *trainer, const char *name,
                                        const void *data, size_t bytes);
AMPC_API ampc_error *ampc_trainer_read(ampc_trainer *trainer, const char *name,
                                       void *data, size_t bytes);

/* Says that the host changed a bound parameter in place, so that the next step
 * rebuilds the 16-bit copies. Binding and writing a parameter imply it. */
AMPC_API void ampc_trainer_refresh(ampc_trainer *trainer);

/* Copies tensors from host memory to the trainer's device, behind all queued
 * work, for a host that has no device code of its own. `staged` describes the
 * copies, which last until the next call, and shares the shapes of `tensors`.
 */
AMPC_API ampc_error *ampc_trainer_stage(ampc_trainer *trainer,
                                        const ampc_tensor *tensors,
                                        size_t count, ampc_tensor *staged);

/* Queues one step of a loaded program on one batch. An output whose `data` is
 * NULL is not stored, and `outputs` may be NULL with a count of zero. */
AMPC_API ampc_error *
ampc_trainer_step(ampc_trainer *trainer, const ampc_program *program,
                  const ampc_tensor *inputs, size_t input_count,
                  const ampc_tensor *outputs, size_t output_count);

/* One command of a step. The texts live as long as the program. */
typedef struct ampc_timing {
  /* "kernel", "matmul", "attention", "convolution", "loop", "copy", "sum",
   * "exchange" or "publish" */
  const char *kind;
  const char *name;   /* of the kernel, or else of the op */
  const char *source; /* "file:line", or "" */
  int64_t bytes;      /* the least that it reads and writes */
  int64_t flops;      /* of its matrix products */
  double seconds;
} ampc_timing;

/* Does what ampc_trainer_step does, waits for the end, and lists the commands
 * that ran, in order. The list lasts until the trainer's next profile. */
AMPC_API ampc_error *
ampc_trainer_profile(ampc_trainer *trainer, const ampc_program *program,
                     const ampc_tensor *inputs, size_t input_count,
                     const ampc_tensor *outputs, size_t output_count,
                     const ampc_timing **timings, size_t *timing_count);

/* A micro-batch that only accumulates is neither applied nor skipped. */
typedef struct ampc_verdict {
  float loss;
  float scale;     /* the loss scale that this step used */
  float grad_norm; /* unscaled, before clipping; NaN when only accumulating */
  int32_t applied;
  int32_t skipped;
} ampc_verdict;

/* Waits for the status of the latest step. If that step broke an amp.assert,
 * as an index out of range does, it changed no weight: `status` is filled in,
 * and the error names the cause and its source line. */
AMPC_API ampc_error *ampc_trainer_verdict(ampc_trainer *trainer,
                                          ampc_verdict *status);

/* Several processes
 *
 * A step compiled with "ranks=N rank=R" trains together with N - 1 others. The
 * host supplies the collectives that it needs. See docs/distributed.md. */

/* `data` is in the trainer's arena. Set `succeeded`, or else the step stops
 * with an error and changes nothing. */
typedef struct ampc_sum {
  float *data;
  size_t count;
  int32_t succeeded;
} ampc_sum;

/* `start_sum` begins to replace the numbers by their sums over all ranks, which
 * must be the same bits on each. `finish_sum` waits for the sum with that
 * `data`. All ranks start theirs in one order, and several may be under way.
 * On CUDA both order their work against the trainer's stream, and need not
 * block. They are called from within a step, and must make no call on the
 * trainer. After a failed step, end the sums under way before the next. */
typedef struct ampc_ranks {
  void *context;
  void (*start_sum)(void *context, ampc_sum *sum);
  void (*finish_sum)(void *context, ampc_sum *sum);
} ampc_ranks;

AMPC_API ampc_error *ampc_trainer_set_ranks(ampc_trainer *trainer,
                                            const ampc_ranks *ranks);

typedef enum ampc_exchange_kind {
  /* Each `part` becomes this rank's part of the sum of all ranks' `whole`. */
  AMPC_REDUCE_SCATTER,
  /* Each `whole` becomes all ranks' `part`, in the order of the ranks. */
  AMPC_ALL_GATHER
} ampc_exchange_kind;

/* `part` has `count` elements, and `whole` that many for each rank. */
typedef struct ampc_shard {
  void *whole;
  void *part;
  size_t count;
  ampc_type type; /* AMPC_F32 in a reduce-scatter */
} ampc_shard;

/* `shards` lasts only for the call. `succeeded` is as in `ampc_sum`. */
typedef struct ampc_exchange {
  ampc_exchange_kind kind;
  const ampc_shard *shards;
  size_t shard_count;
  int32_t succeeded;
} ampc_exchange;

/* A step with "shard=true" needs these too, and all that is said of sums holds
 * for them. Exchanges finish in the order in which they start. */
typedef struct ampc_exchanges {
  void *context;
  void (*start)(void *context, ampc_exchange *exchange);
  void (*finish)(void *context, ampc_exchange *exchange);
} ampc_exchanges;

AMPC_API ampc_error *
ampc_trainer_set_exchanges(ampc_trainer *trainer,
                           const ampc_exchanges *exchanges);

/* Programs can step together only if this is the same for all, as it is for one
 * model at any batch shape. It is zero for a program of one rank. */
AMPC_API uint64_t ampc_program_sum_signature(const ampc_program *program);

/* Checkpoints
 *
 * A checkpoint is a safetensors file, which docs/formats.md describes. */

typedef struct ampc_named_tensor {
  const char *name;
  ampc_tensor tensor; /* in host memory */
} ampc_named_tensor;

/* Saves all of a loaded program's state, its stored inputs, the rest of its
 * schedule, and any `extras` of the host's own. If the process dies at any
 * moment, `path` holds the old file or the new one. */
AMPC_API ampc_error *ampc_trainer_save(ampc_trainer *trainer,
                                       const ampc_program *program,
                                       const char *path,
                                       const ampc_named_tensor *extras,
                                       size_t extra_count);

/* Gives the options that the saved program's types came from, repairs included.
 * Compile with them to resume exactly. Free them with ampc_text_destroy. */
AMPC_API ampc_error *ampc_checkpoint_options(const char *path, char **options);

/* Writes the state of a loaded program, bound or not. A file that is cut short,
 * foreign, newer or of another model is refused, and changes nothing.
 * Hyperparameters then follow the file's schedule, if it has one. Only an
 * applied update advances it, so a step first waits for the status of the
 * update before it. An update beyond the schedule's end is refused. */
AMPC_API ampc_error *ampc_trainer_restore(ampc_trainer *trainer,
                                          const ampc_program *program,
                                          const char *path);

/* Gives how many more updates the schedule of a loaded program has values for,
 * or -1 if none of its hyperparameters follows one. */
AMPC_API ampc_error *ampc_trainer_scheduled_updates(ampc_trainer *trainer,
                                                    const ampc_program *program,
                                                    int64_t *updates);

/* Gives the value that a restored file had for the input of that name, or NULL.
 * An export stores each tensor that its loss reads from outside the batch. The
 * value is in host memory, and lasts until the trainer's next restore. */
AMPC_API const ampc_tensor *ampc_trainer_stored_input(ampc_trainer *trainer,
                                                      const char *name);

/* Regions
 *
 * A program compiled from a function @forward, in place of @train, has a
 * forward pass and perhaps a backward pass. It is loaded on a trainer like any
 * other. Its commands use the host's tensors where they lie, so on CUDA all of
 * them must be aligned to 16 bytes, and none that is written may overlap
 * another. */

/* The arrays have a flag for each input or output, and last while the program
 * stays loaded. */
typedef struct ampc_backward_plan {
  size_t saved_bytes;           /* what a forward pass saves */
  const int32_t *input_is_read; /* it must stay unchanged until the backward */
  const int32_t *input_has_gradient;
  const int32_t *output_has_gradient;
} ampc_backward_plan;

/* Describes the backward pass of a loaded program, for a loss that uses just
 * the outputs flagged in `output_is_used`, or all if that is NULL. The first
 * call that leaves out some outputs compiles and loads that backward pass.
 * `saved_bytes` is the same for every choice. */
AMPC_API ampc_error *ampc_trainer_plan_backward(ampc_trainer *trainer,
                                                const ampc_program *program,
                                                const int32_t *output_is_used,
                                                size_t output_count,
                                                ampc_backward_plan *plan);

/* Queues a forward pass, which fills the outputs and the `saved_bytes` of
 * device memory at `saved`. If the program has an amp.assert, as one with
 * indices does, the call waits for that check and gives its error. */
AMPC_API ampc_error *
ampc_trainer_forward(ampc_trainer *trainer, const ampc_program *program,
                     const ampc_tensor *inputs, size_t input_count,
                     const ampc_tensor *outputs, size_t output_count,
                     void *saved, size_t saved_bytes);

/* Queues the backward pass of the forward pass that filled `saved`, which it
 * only reads. Gradients are f32, and there is one for each input and for each
 * output. That of an unused output has NULL `data`. Inputs that the plan does
 * not read, and gradients that it does not have, are ignored. */
AMPC_API ampc_error *
ampc_trainer_backward(ampc_trainer *trainer, const ampc_program *program,
                      const ampc_tensor *inputs,
                      const ampc_tensor *input_gradients, size_t input_count,
                      const ampc_tensor *output_gradients, size_t output_count,
                      const void *saved, size_t saved_bytes);

/* To need less memory, a host may give the saved memory in `count` parts, and
 * run the backward pass in as many stages. No stage after stage k reads part k,
 * and an input's gradient needs no memory before its stage. The arrays last as
 * the plan's do. */
typedef struct ampc_backward_stages {
  size_t count;
  const size_t *part_bytes; /* the same for every choice of outputs */
  const size_t *stage_of_gradient;
} ampc_backward_stages;

AMPC_API ampc_error *ampc_trainer_plan_stages(ampc_trainer *trainer,
                                              const ampc_program *program,
                                              const int32_t *output_is_used,
                                              size_t output_count,
                                              ampc_backward_stages *stages);

AMPC_API ampc_error *ampc_trainer_forward_in_parts(
    ampc_trainer *trainer, const ampc_program *program,
    const ampc_tensor *inputs, size_t input_count, const ampc_tensor *outputs,
    size_t output_count, void *const *parts, size_t part_count);

/* The stages run in order, with no other pass or step on the trainer between
 * them. Earlier parts and later gradients are ignored. */
AMPC_API ampc_error *ampc_trainer_backward_stage(
    ampc_trainer *trainer, const ampc_program *program,
    const ampc_tensor *inputs, const ampc_tensor *input_gradients,
    size_t input_count, const ampc_tensor *output_gradients,
    size_t output_count, void *const *parts, size_t part_count, size_t stage);

/* Overflows
 *
 * docs/precision.md explains the causes and the repairs. Most hosts need only
 * ampc_trainer_handle_overflow, further down, which is built on these. */

/* What the latest step, or the latest forward pass of a region, noticed. */
typedef enum ampc_symptom {
  AMPC_HEALTHY = 0,
  AMPC_FORWARD_NOT_FINITE = 1, /* f16 value, buffer, or loss and gradient too */
  AMPC_GRADIENT_NOT_FINITE = 2 /* a gradient, after a healthy forward pass */
} ampc_symptom;

/* Waits for the status, as ampc_trainer_verdict does. A region is checked only
 * if it uses f16. One that is not is healthy, and is not waited for. */
AMPC_API ampc_error *ampc_trainer_symptom(ampc_trainer *trainer,
                                          ampc_symptom *symptom);

typedef enum ampc_cause {
  AMPC_GRADIENT_OVERFLOW = 0, /* a scaled gradient is beyond 16 bits */
  AMPC_FORWARD_OVERFLOW = 1,  /* a forward value fails only in 16 bits */
  AMPC_NOT_FINITE_IN_FP32 = 2,
  AMPC_UNDECIDED = 3,
  /* Only ampc_trainer_probe finds these two, which give no NaN. */
  AMPC_UNDERFLOW = 4, /* a value or a gradient is too small for f16 */
  AMPC_ROUNDING = 5   /* an op's rounding swamps what its users need */
} ampc_cause;

/* A text that does not apply is empty. */
typedef struct ampc_finding {
  ampc_cause cause;
  int32_t in_gradient; /* whether the value is one of the backward pass */
  const char *op;      /* such as "matmul" or "log"; or "input", or a role */
  const char *name;    /* of a matrix op, an input or a state */
  const char *module;
  const char *source; /* "file:line" */
  double magnitude;   /* the largest in fp32, times the scale for a gradient */
  /* The pipeline option that mends it when given `name`, if one does: "widen"
   * or "widen-result". In a policy's report it may be any `kind` of a repair.
   */
  const char *repair;
} ampc_finding;

/* What to replay. Only a region's backward pass has `output_gradients`, which
 * are as in ampc_trainer_backward. */
typedef struct ampc_batch {
  const ampc_tensor *inputs;
  size_t input_count;
  const ampc_tensor *output_gradients;
  size_t output_count;
} ampc_batch;

/* Replays the latest step or pass slowly, with the same random numbers, to find
 * what was not finite. It changes no state, and frees its memory again. `batch`
 * may be NULL for a step: CUDA has copies of its inputs, and on the CPU they
 * must still be in place. The findings come in the order of
 * the ops. There is at least one, and they last until the next diagnosis. */
AMPC_API ampc_error *ampc_trainer_diagnose(ampc_trainer *trainer,
                                           const ampc_program *program,
                                           const ampc_batch *batch,
                                           const ampc_finding **findings,
                                           size_t *finding_count);

/* Says that the latest step's gradient was not the loss scale's fault. A
 * dynamic scale and its count of clean updates go back to what they were. */
AMPC_API ampc_error *ampc_trainer_excuse_scale(ampc_trainer *trainer);

/* The overflow policy
 *
 * It decides when to replay, what to widen, whether a back-off stands and what
 * to tell the user. A policy serves one model, and one thread at a time. */

typedef struct ampc_overflow_policy ampc_overflow_policy;

typedef struct ampc_repair {
  /* A matrix op's name, such as "head#0". For a scale, the exponent of its
   * power of two follows, as in "head#0:20". */
  const char *op;
  /* The pipeline option: "widen", "widen-result", "scale", "row-scales" or
   * "no-fp8". */
  const char *kind;
} ampc_repair;

typedef enum ampc_repair_mode {
  /* The trainer compiles and loads each of its steps again, and the host goes
   * on with the same ampc_program. A region is still the host's to compile. */
  AMPC_REPAIR_AND_RELOAD = 0,
  /* The host compiles again, with the option KIND=OP of each repair. */
  AMPC_REPAIR_BY_HOST = 1,
  AMPC_REPAIR_NEVER = 2
} ampc_repair_mode;

/* Zeros are the defaults. */
typedef struct ampc_overflow_settings {
  ampc_repair_mode repair;
  /* Set it if the updates and the loss scale are not this host's, so that no
   * message claims to have skipped one or lowered the other. */
  int32_t is_advisory;
  const ampc_repair *repairs; /* those of an earlier run */
  size_t repair_count;
} ampc_overflow_settings;

/* `settings` may be NULL. */
AMPC_API ampc_error *
ampc_overflow_policy_create(const ampc_overflow_settings *settings,
                            ampc_overflow_policy **policy);
AMPC_API void ampc_overflow_policy_destroy(ampc_overflow_policy *policy);

/* As MPI_Allgather, on host memory: `all_gather` fills `all` with the `bytes`
 * of each rank in order, and returns whether it succeeded. It is called only
 * after a failure or in a probe, by all ranks alike, and must make no call on
 * the trainer. */
typedef struct ampc_gather {
  void *context;
  size_t ranks;
  int32_t (*all_gather)(void *context, const void *own, size_t bytes,
                        void *all);
} ampc_gather;

/* Whether an overflow can still lower the loss scale. A fixed scale is at its
 * floor. */
typedef enum ampc_scale_level {
  AMPC_SCALE_UNKNOWN = 0,
  AMPC_SCALE_ABOVE_FLOOR = 1,
  AMPC_SCALE_AT_FLOOR = 2
} ampc_scale_level;

/* What only the host knows. Each pointer may be NULL. */
typedef struct ampc_overflow_context {
  int64_t step; /* its number, for messages and for pacing the replays */
  const char *const *input_names; /* what messages call each input */
  const ampc_gather *gather;      /* a step with several ranks needs it */
  const ampc_batch *batch; /* as in ampc_trainer_diagnose; a region needs it */

  /* The rest is for regions. */
  const ampc_tensor *outputs; /* of a forward pass that failed */
  size_t output_count;
  ampc_scale_level scale_level; /* of a backward pass */
  /* No message for what is not finite in fp32 too, as the host asks again if
   * that reaches a gradient. */
  int32_t is_quiet_about_fp32;
} ampc_overflow_context;

typedef enum ampc_message_kind {
  AMPC_MESSAGE_REPAIR = 0,
  AMPC_MESSAGE_NEW_PLACE = 1, /* the first unrepaired failure of an op */
  AMPC_MESSAGE_STALL = 2,     /* after 50 skips in a row, then 500, and so on */
  AMPC_MESSAGE_PROBE_FAILED = 3
} ampc_message_kind;

typedef struct ampc_message {
  ampc_message_kind kind;
  const char *text;
} ampc_message;

typedef struct ampc_overflow {
  ampc_finding finding;
  int64_t step;
  int32_t rank;       /* whose batch showed it, or -1 */
  int32_t replayed;   /* if not, it is taken to be as the latest one like it */
  const char *place;  /* such as "the matmul in head (model.py:41)" */
  const char *action; /* such as "widened the op to f32" */
  const char *text;   /* all of this as one line */
} ampc_overflow;

/* Its arrays and texts last until the next call on the policy. */
typedef struct ampc_overflow_report {
  const ampc_message *messages; /* what the user should see; usually none */
  size_t message_count;
  /* One for each op that was repaired, or else one if the call failed. */
  const ampc_overflow *overflows;
  size_t overflow_count;
  const ampc_repair *repairs; /* all, with the program's earlier ones */
  size_t repair_count;
  int32_t repaired; /* whether any is new */
  /* A gradient failed, but not because of the loss scale. A step's back-off has
   * been undone, and a region's host should keep its own scale as it was. */
  int32_t undo_backoff;
} ampc_overflow_report;

/* Call it once after each step, or after each pass of a region that was not
 * finite. It waits for the step's status, and if that is healthy only counts
 * it. A replay that fails is reported as undecided, and is no error. With no
 * `context`, steps are numbered from the policy's first. */
AMPC_API ampc_error *
ampc_trainer_handle_overflow(ampc_trainer *trainer, const ampc_program *program,
                             ampc_overflow_policy *policy,
                             const ampc_overflow_context *context,
                             ampc_overflow_report *report);

/* Whether a probe is due before that step, counting from zero: at the first,
 * and at growing intervals after it. A region's steps are its updates. */
AMPC_API int32_t ampc_probe_is_due(const ampc_program *program, int64_t step);

/* Call it before a step, with that step's inputs in `context->batch`. It
 * measures what each op loses to rounding and to underflow, and repairs as
 * ampc_trainer_handle_overflow does. It changes no state, and takes about as
 * long as a step. For a region, call it before the forward pass, and in f16
 * again with the outputs' gradients. With AMPC_REPAIR_NEVER it does nothing. */
AMPC_API ampc_error *ampc_trainer_probe(ampc_trainer *trainer,
                                        const ampc_program *program,
                                        ampc_overflow_policy *policy,
                                        const ampc_overflow_context *context,
                                        ampc_overflow_report *report);

/* For a host that makes its own updates: counts one, for the stall warning. A
 * NULL `status` stands for a finite forward pass that has no backward pass.
 * `latest`, if not NULL, is the overflow's text for that warning to quote. */
AMPC_API ampc_error *
ampc_overflow_policy_note_status(ampc_overflow_policy *policy,
                                 const ampc_verdict *status, const char *latest,
                                 ampc_overflow_report *report);

/* Reports a failure in the host's own f32 code, which no replay can see. */
AMPC_API ampc_error *
ampc_overflow_policy_note_finding(ampc_overflow_policy *policy, int64_t step,
                                  const ampc_finding *finding,
                                  ampc_overflow_report *report);

/* Explaining
 *
 * Both functions give JSON, which docs/c-api.md describes. Free it with
 * ampc_text_destroy. */

/* Each matrix op's types and their reason, the commands, and the memory beside
 * that of fp32. It generates no machine code. */
AMPC_API ampc_error *ampc_explain(const char *source, size_t size,
                                  const char *name, const char *options,
                                  char **json);

/* Replays as ampc_trainer_diagnose does, in fp32 and with today's weights, and
 * gives the range and the exponents of each matrix op's values and gradients,
 * and the error that its rounding makes.
 * With `every_op`, it gives just the ranges, of all values. */
AMPC_API ampc_error *ampc_trainer_measure(ampc_trainer *trainer,
                                          const ampc_program *program,
                                          const ampc_batch *batch,
                                          int32_t every_op, char **json);

/* Fills host memory with the numbers in [0, 1) that a step draws for a stream,
 * given the states "amp:seed" and "amp:counter" before it. Dropout keeps an
 * element whose number is at least the rate. */
AMPC_API void ampc_random_uniform(int64_t seed, int64_t counter, int64_t stream,
                                  float *numbers, size_t count);

#ifdef __cplusplus
}
#endif

#endif /* AMPC_C_AMPC_H */
