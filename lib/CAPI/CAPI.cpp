// The C API: checks pointers, and turns exceptions into owned errors.

#include "ampc-c/ampc.h"
#include "ampc/ABI/Random.h"
#include "ampc/JIT/Compiler.h"
#include "ampc/Runtime/Trainer.h"
#include "ampc/Storage/Checkpoint.h"

#include <cstring>
#include <mutex>

using ampc::runtime::Error;

struct ampc_error {
  std::string message;
};

struct ampc_program : std::enable_shared_from_this<ampc_program> {
  ampc::runtime::Program program;
  std::vector<ampc_slot> slots;
  /// The host's share. Each trainer that loads the program holds another.
  std::shared_ptr<ampc_program> hostShare;

  struct Variation {
    std::mutex mutex;
    std::optional<ampc::runtime::Program> program;
  };

  /// Compiles each variant once, for all trainers. Threads may compile several
  /// at once.
  const ampc::runtime::Program &recompile(const ampc::Variant &variant) const;

  std::string source, name, options;
  mutable std::mutex variantsMutex;
  mutable std::map<ampc::Variant, Variation> variants;
};

struct ampc_trainer : ampc::runtime::Trainer {
  using Trainer::Trainer;
};

struct ampc_overflow_policy : ampc::runtime::OverflowPolicy {
  using OverflowPolicy::OverflowPolicy;
};

/// Reporting this error allocates nothing, and destroying it frees nothing.
static ampc_error *outOfMemory() {
  static ampc_error error{"out of memory"};
  return &error;
}

template <typename Body>
static ampc_error *guarded(Body body) noexcept {
  try {
    try {
      body();
      return nullptr;
    } catch (const std::bad_alloc &) {
      return outOfMemory();
    } catch (const std::exception &error) {
      return new ampc_error{error.what()};
    } catch (...) {
      return new ampc_error{"a library threw an unknown exception"};
    }
  } catch (...) {
    return outOfMemory();
  }
}

template <typename T>
static T *required(T *pointer, const char *argument) {
  if (!pointer)
    throw Error(std::string("the argument `") + argument + "` is NULL");
  return pointer;
}

template <typename T>
static std::span<T> requiredSpan(T *first, size_t count, const char *argument) {
  return {count == 0 ? first : required(first, argument), count};
}

static ampc::CompileRequest makeRequest(const char *source, size_t size,
                                        const char *name, const char *options) {
  return {.source = {required(source, "source"), size},
          .name = required(name, "name"),
          .options = required(options, "options")};
}

template <typename T>
static T unwrap(ampc::Compiled<T> compiled) {
  if (!compiled.value)
    throw Error(compiled.errors);
  return std::move(*compiled.value);
}

const ampc::runtime::Program &
ampc_program::recompile(const ampc::Variant &variant) const {
  if (variant == ampc::Variant())
    return program;
  Variation &variation = [&]() -> Variation & {
    std::scoped_lock lock(variantsMutex);
    return variants[variant];
  }();
  std::scoped_lock lock(variation.mutex);
  if (!variation.program)
    variation.program = unwrap(ampc::compile({source, name, options, variant}));
  return *variation.program;
}

uint32_t ampc_api_version() { return AMPC_API_VERSION; }

const char *ampc_error_message(const ampc_error *error) {
  return error ? error->message.c_str() : "";
}

void ampc_error_destroy(ampc_error *error) {
  if (error != outOfMemory())
    delete error;
}

ampc_error *ampc_compile(const char *source, size_t size, const char *name,
                         const char *options, ampc_program **program) {
  return guarded([&] {
    *required(program, "program") = nullptr;
    auto handle = std::make_shared<ampc_program>();
    handle->program =
        unwrap(ampc::compile(makeRequest(source, size, name, options)));
    handle->source.assign(source, size);
    handle->name = name;
    handle->options = options;
    for (const ampc::runtime::Slot &slot : handle->program.slots)
      handle->slots.push_back({.name = slot.name.c_str(),
                               .role = slot.role,
                               .type = slot.type,
                               .rank = int32_t(slot.shape.size()),
                               .shape = slot.shape.data(),
                               .written = slot.written});
    handle->hostShare = handle;
    *program = handle.get();
  });
}

void ampc_program_destroy(ampc_program *program) {
  if (program)
    program->hostShare.reset();
}

/// Gives the host a copy of what `make` returns.
template <typename Make>
static ampc_error *giveText(char **place, const char *argument, Make make) {
  return guarded([&] {
    *required(place, argument) = nullptr;
    std::string text = make();
    *place = new char[text.size() + 1];
    std::memcpy(*place, text.c_str(), text.size() + 1);
  });
}

ampc_error *ampc_lower(const char *source, size_t size, const char *name,
                       const char *options, char **text) {
  return giveText(text, "text", [&] {
    return unwrap(ampc::lower(makeRequest(source, size, name, options)));
  });
}

ampc_error *ampc_explain(const char *source, size_t size, const char *name,
                         const char *options, char **json) {
  return giveText(json, "json", [&] {
    return unwrap(ampc::explain(makeRequest(source, size, name, options)));
  });
}

void ampc_text_destroy(char *text) { delete[] text; }

size_t ampc_program_slot_count(const ampc_program *program) {
  return program ? program->slots.size() : 0;
}

const ampc_slot *ampc_program_slot(const ampc_program *program, size_t index) {
  return index < ampc_program_slot_count(program) ? &program->slots[index]
                                                  : nullptr;
}

size_t ampc_program_arena_bytes(const ampc_program *program) {
  return program ? program->program.arenaBytes : 0;
}

static const char *textAt(const std::vector<std::string> &texts, size_t index) {
  return index < texts.size() ? texts[index].c_str() : nullptr;
}

const char *ampc_program_narrow_op(const ampc_program *program, size_t index) {
  return program ? textAt(program->program.narrowOps, index) : nullptr;
}

const char *ampc_program_fp8_op(const ampc_program *program, size_t index) {
  return program ? textAt(program->program.fp8Ops, index) : nullptr;
}

ampc_kernel_counts ampc_program_kernel_counts(const ampc_program *program) {
  if (!program)
    return {};
  auto [built, inMemory, onDisk] = program->program.kernelCounts;
  return {built, inMemory, onDisk};
}

ampc_error *ampc_trainer_create(const char *device, ampc_trainer **trainer) {
  return guarded([&] {
    *required(trainer, "trainer") = nullptr;
    *trainer = new ampc_trainer(required(device, "device"));
  });
}

void ampc_trainer_destroy(ampc_trainer *trainer) { delete trainer; }

const char *ampc_trainer_target(const ampc_trainer *trainer) {
  return trainer ? trainer->getTargetName().c_str() : nullptr;
}

ampc_error *ampc_trainer_set_stream(ampc_trainer *trainer, void *stream) {
  return guarded([&] { required(trainer, "trainer")->setStream(stream); });
}

ampc_error *ampc_trainer_set_allocator(ampc_trainer *trainer,
                                       const ampc_allocator *allocator) {
  return guarded([&] {
    required(required(allocator, "allocator")->allocate, "allocator->allocate");
    required(allocator->release, "allocator->release");
    required(trainer, "trainer")->setAllocator(*allocator);
  });
}

ampc_error *ampc_trainer_set_ranks(ampc_trainer *trainer,
                                   const ampc_ranks *ranks) {
  return guarded([&] {
    required(required(ranks, "ranks")->start_sum, "ranks->start_sum");
    required(ranks->finish_sum, "ranks->finish_sum");
    required(trainer, "trainer")->setRanks(*ranks);
  });
}

ampc_error *ampc_trainer_set_exchanges(ampc_trainer *trainer,
                                       const ampc_exchanges *exchanges) {
  return guarded([&] {
    required(required(exchanges, "exchanges")->start, "exchanges->start");
    required(exchanges->finish, "exchanges->finish");
    required(trainer, "trainer")->setExchanges(*exchanges);
  });
}

uint64_t ampc_program_sum_signature(const ampc_program *program) {
  return program ? program->program.sumSignature : 0;
}

ampc_error *ampc_trainer_bind(ampc_trainer *trainer, const char *name,
                              const ampc_tensor *tensor) {
  return guarded([&] {
    required(trainer, "trainer")
        ->bind(required(name, "name"), *required(tensor, "tensor"));
  });
}

ampc_error *ampc_trainer_load(ampc_trainer *trainer,
                              const ampc_program *program) {
  return guarded([&] {
    auto share = required(program, "program")->shared_from_this();
    required(trainer, "trainer")
        ->load({share, &share->program},
               std::bind_front(&ampc_program::recompile, program));
  });
}

void ampc_trainer_unload(ampc_trainer *trainer, const ampc_program *program) {
  if (trainer && program)
    trainer->unload(program->program);
}

ampc_error *ampc_trainer_write(ampc_trainer *trainer, const char *name,
                               const void *data, size_t bytes) {
  return guarded([&] {
    required(trainer, "trainer")
        ->write(required(name, "name"), required(data, "data"), bytes);
  });
}

ampc_error *ampc_trainer_read(ampc_trainer *trainer, const char *name,
                              void *data, size_t bytes) {
  return guarded([&] {
    required(trainer, "trainer")
        ->read(required(name, "name"), required(data, "data"), bytes);
  });
}

void ampc_trainer_refresh(ampc_trainer *trainer) {
  if (trainer)
    trainer->refresh();
}

ampc_error *ampc_trainer_save(ampc_trainer *trainer,
                              const ampc_program *program, const char *path,
                              const ampc_named_tensor *extras,
                              size_t extraCount) {
  return guarded([&] {
    required(program, "program");
    ampc::storage::saveCheckpoint(
        *required(trainer, "trainer"), program->program,
        requiredSpan(extras, extraCount, "extras"), required(path, "path"));
  });
}

ampc_error *ampc_checkpoint_options(const char *path, char **options) {
  return giveText(options, "options", [&] {
    return ampc::storage::optionsOfCheckpoint(required(path, "path"));
  });
}

ampc_error *ampc_trainer_restore(ampc_trainer *trainer,
                                 const ampc_program *program,
                                 const char *path) {
  return guarded([&] {
    ampc::storage::restoreCheckpoint(*required(trainer, "trainer"),
                                     required(program, "program")->program,
                                     required(path, "path"));
  });
}

ampc_error *ampc_trainer_scheduled_updates(ampc_trainer *trainer,
                                           const ampc_program *program,
                                           int64_t *updates) {
  return guarded([&] {
    *required(updates, "updates") =
        required(trainer, "trainer")
            ->scheduledUpdates(required(program, "program")->program)
            .value_or(-1);
  });
}

const ampc_tensor *ampc_trainer_stored_input(ampc_trainer *trainer,
                                             const char *name) {
  if (trainer && name)
    for (const auto &[input, stored] : trainer->storedInputs)
      if (input == name)
        return &stored->tensor;
  return nullptr;
}

ampc_error *ampc_trainer_stage(ampc_trainer *trainer,
                               const ampc_tensor *tensors, size_t count,
                               ampc_tensor *staged) {
  return guarded([&] {
    required(trainer, "trainer")
        ->stage(requiredSpan(tensors, count, "tensors"),
                requiredSpan(staged, count, "staged"));
  });
}

ampc_error *ampc_trainer_step(ampc_trainer *trainer,
                              const ampc_program *program,
                              const ampc_tensor *inputs, size_t inputCount,
                              const ampc_tensor *outputs, size_t outputCount) {
  return guarded([&] {
    required(trainer, "trainer")
        ->step(required(program, "program")->program,
               requiredSpan(inputs, inputCount, "inputs"),
               requiredSpan(outputs, outputCount, "outputs"));
  });
}

ampc_error *ampc_trainer_profile(ampc_trainer *trainer,
                                 const ampc_program *program,
                                 const ampc_tensor *inputs, size_t inputCount,
                                 const ampc_tensor *outputs, size_t outputCount,
                                 const ampc_timing **timings,
                                 size_t *timingCount) {
  return guarded([&] {
    *required(timings, "timings") = nullptr;
    *required(timingCount, "timing_count") = 0;
    std::span<const ampc_timing> measured =
        required(trainer, "trainer")
            ->profile(required(program, "program")->program,
                      requiredSpan(inputs, inputCount, "inputs"),
                      requiredSpan(outputs, outputCount, "outputs"));
    *timings = measured.data();
    *timingCount = measured.size();
  });
}

ampc_error *ampc_trainer_verdict(ampc_trainer *trainer, ampc_verdict *status) {
  return guarded([&] {
    required(trainer, "trainer")->awaitStatus(*required(status, "status"));
  });
}

ampc_error *ampc_trainer_plan_backward(ampc_trainer *trainer,
                                       const ampc_program *program,
                                       const int32_t *outputIsUsed,
                                       size_t outputCount,
                                       ampc_backward_plan *plan) {
  return guarded([&] {
    *required(plan, "plan") = {};
    *plan = required(trainer, "trainer")
                ->planBackward(required(program, "program")->program,
                               {outputIsUsed, outputIsUsed ? outputCount : 0});
  });
}

static std::vector<void *> partsOf(ampc_trainer *trainer,
                                   const ampc_program *program,
                                   const void *saved, size_t bytes) {
  return required(trainer, "trainer")
      ->partsOf(
          required(program, "program")->program,
          requiredSpan(static_cast<const std::byte *>(saved), bytes, "saved"));
}

ampc_error *ampc_trainer_plan_stages(ampc_trainer *trainer,
                                     const ampc_program *program,
                                     const int32_t *outputIsUsed,
                                     size_t outputCount,
                                     ampc_backward_stages *stages) {
  return guarded([&] {
    *required(stages, "stages") = {};
    *stages = required(trainer, "trainer")
                  ->planStages(required(program, "program")->program,
                               {outputIsUsed, outputIsUsed ? outputCount : 0});
  });
}

ampc_error *ampc_trainer_forward(ampc_trainer *trainer,
                                 const ampc_program *program,
                                 const ampc_tensor *inputs, size_t inputCount,
                                 const ampc_tensor *outputs, size_t outputCount,
                                 void *saved, size_t savedBytes) {
  return guarded([&] {
    std::vector<void *> parts = partsOf(trainer, program, saved, savedBytes);
    trainer->forward(program->program,
                     requiredSpan(inputs, inputCount, "inputs"),
                     requiredSpan(outputs, outputCount, "outputs"), parts);
  });
}

ampc_error *ampc_trainer_forward_in_parts(
    ampc_trainer *trainer, const ampc_program *program,
    const ampc_tensor *inputs, size_t inputCount, const ampc_tensor *outputs,
    size_t outputCount, void *const *parts, size_t partCount) {
  return guarded([&] {
    required(trainer, "trainer")
        ->forward(required(program, "program")->program,
                  requiredSpan(inputs, inputCount, "inputs"),
                  requiredSpan(outputs, outputCount, "outputs"),
                  requiredSpan(parts, partCount, "parts"));
  });
}

ampc_error *
ampc_trainer_backward(ampc_trainer *trainer, const ampc_program *program,
                      const ampc_tensor *inputs,
                      const ampc_tensor *inputGradients, size_t inputCount,
                      const ampc_tensor *outputGradients, size_t outputCount,
                      const void *saved, size_t savedBytes) {
  return guarded([&] {
    std::vector<void *> parts = partsOf(trainer, program, saved, savedBytes);
    trainer->backward(
        program->program, requiredSpan(inputs, inputCount, "inputs"),
        requiredSpan(inputGradients, inputCount, "input_gradients"),
        requiredSpan(outputGradients, outputCount, "output_gradients"), parts,
        std::nullopt);
  });
}

ampc_error *ampc_trainer_backward_stage(
    ampc_trainer *trainer, const ampc_program *program,
    const ampc_tensor *inputs, const ampc_tensor *inputGradients,
    size_t inputCount, const ampc_tensor *outputGradients, size_t outputCount,
    void *const *parts, size_t partCount, size_t stage) {
  return guarded([&] {
    required(trainer, "trainer")
        ->backward(
            required(program, "program")->program,
            requiredSpan(inputs, inputCount, "inputs"),
            requiredSpan(inputGradients, inputCount, "input_gradients"),
            requiredSpan(outputGradients, outputCount, "output_gradients"),
            requiredSpan(parts, partCount, "parts"), stage);
  });
}

size_t ampc_trainer_memory_budget(ampc_trainer *trainer,
                                  const ampc_program *program) {
  return trainer && program ? trainer->memoryBudgetOf(program->program) : 0;
}

const char *ampc_trainer_fallback(ampc_trainer *trainer, size_t index) {
  return trainer ? trainer->fallbacks().at(index) : nullptr;
}

ampc_error *ampc_trainer_symptom(ampc_trainer *trainer, ampc_symptom *symptom) {
  return guarded([&] {
    *required(symptom, "symptom") =
        required(trainer, "trainer")->awaitSymptom();
  });
}

static const ampc_batch *checkedBatch(const ampc_batch *batch) {
  if (batch) {
    requiredSpan(batch->inputs, batch->input_count, "batch->inputs");
    requiredSpan(batch->output_gradients, batch->output_count,
                 "batch->output_gradients");
  }
  return batch;
}

ampc_error *ampc_trainer_diagnose(ampc_trainer *trainer,
                                  const ampc_program *program,
                                  const ampc_batch *batch,
                                  const ampc_finding **findings,
                                  size_t *findingCount) {
  return guarded([&] {
    *required(findings, "findings") = nullptr;
    *required(findingCount, "finding_count") = 0;
    std::span<const ampc_finding> found =
        required(trainer, "trainer")
            ->diagnose(required(program, "program")->program,
                       checkedBatch(batch));
    *findings = found.data();
    *findingCount = found.size();
  });
}

ampc_error *ampc_trainer_excuse_scale(ampc_trainer *trainer) {
  return guarded([&] { required(trainer, "trainer")->undoBackoff(); });
}

ampc_error *ampc_overflow_policy_create(const ampc_overflow_settings *given,
                                        ampc_overflow_policy **policy) {
  return guarded([&] {
    *required(policy, "policy") = nullptr;
    ampc_overflow_settings settings = given ? *given : ampc_overflow_settings();
    requiredSpan(settings.repairs, settings.repair_count, "settings->repairs");
    if (unsigned(settings.repair) > AMPC_REPAIR_NEVER)
      throw Error("`settings->repair` is no ampc_repair_mode");
    *policy = new ampc_overflow_policy(settings);
  });
}

void ampc_overflow_policy_destroy(ampc_overflow_policy *policy) {
  delete policy;
}

/// Gives the host all that `body` adds to the policy's report.
template <typename Body>
static ampc_error *giveReport(ampc_overflow_policy *policy,
                              ampc_overflow_report *report, Body body) {
  return guarded([&] {
    *required(report, "report") = {};
    required(policy, "policy")->startReport();
    body();
    *report = policy->finishReport();
  });
}

static void checkContext(const ampc_overflow_context &context) {
  checkedBatch(context.batch);
  requiredSpan(context.outputs, context.output_count, "context->outputs");
  if (context.gather &&
      (!context.gather->all_gather || context.gather->ranks == 0))
    throw Error("`context->gather` needs a function, and at least one rank");
}

int32_t ampc_probe_is_due(const ampc_program *program, int64_t step) {
  return program && step % program->program.window == 0 &&
         ampc::runtime::isProbeDue(step / program->program.window);
}

ampc_error *ampc_trainer_probe(ampc_trainer *trainer,
                               const ampc_program *program,
                               ampc_overflow_policy *policy,
                               const ampc_overflow_context *context,
                               ampc_overflow_report *report) {
  return giveReport(policy, report, [&] {
    checkContext(*required(context, "context"));
    required(trainer, "trainer")
        ->probe(required(program, "program")->program, *policy, *context);
  });
}

ampc_error *ampc_trainer_handle_overflow(ampc_trainer *trainer,
                                         const ampc_program *program,
                                         ampc_overflow_policy *policy,
                                         const ampc_overflow_context *given,
                                         ampc_overflow_report *report) {
  return giveReport(policy, report, [&] {
    ampc_overflow_context context = given ? *given : ampc_overflow_context();
    if (!given)
      context.step = policy->statusCount();
    checkContext(context);
    required(trainer, "trainer")
        ->handleOverflow(required(program, "program")->program, *policy,
                         context);
  });
}

ampc_error *ampc_overflow_policy_note_status(ampc_overflow_policy *policy,
                                             const ampc_verdict *status,
                                             const char *latest,
                                             ampc_overflow_report *report) {
  // `latest` may be a text of the report that this one replaces.
  std::optional<std::string> quoted;
  if (ampc_error *error = latest ? guarded([&] { quoted = latest; }) : nullptr)
    return error;
  return giveReport(policy, report, [&] {
    policy->noteStatus(status, quoted ? quoted->c_str() : nullptr);
  });
}

ampc_error *ampc_overflow_policy_note_finding(ampc_overflow_policy *policy,
                                              int64_t step,
                                              const ampc_finding *finding,
                                              ampc_overflow_report *report) {
  return giveReport(policy, report, [&] {
    if (required(finding, "finding")->cause != AMPC_NOT_FINITE_IN_FP32)
      throw Error("`finding->cause` must be AMPC_NOT_FINITE_IN_FP32");
    policy->noteFinding(step, ampc::runtime::Finding::copyOf(*finding));
  });
}

ampc_error *ampc_trainer_measure(ampc_trainer *trainer,
                                 const ampc_program *program,
                                 const ampc_batch *batch, int32_t everyOp,
                                 char **json) {
  return giveText(json, "json", [&] {
    return ampc::toJson(required(trainer, "trainer")
                            ->measure(required(program, "program")->program,
                                      checkedBatch(batch), everyOp != 0));
  });
}

void ampc_random_uniform(int64_t seed, int64_t counter, int64_t stream,
                         float *numbers, size_t count) {
  if (!numbers)
    return;
  uint64_t key = ampc::random::key(seed, counter, stream);
  for (size_t i = 0; i < count; ++i)
    numbers[i] = ampc::random::uniform(key, i);
}
