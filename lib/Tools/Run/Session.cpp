#include "Session.h"
#include "Progress.h"

#include "ampc/ABI/StateNames.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ampc::run {

using storage::Error;

void check(ampc_error *error) {
  std::unique_ptr<ampc_error, void (*)(ampc_error *)> owned(error,
                                                            ampc_error_destroy);
  if (owned)
    throw Error(ampc_error_message(error));
}

static size_t countOf(const ampc_slot &slot) {
  return std::accumulate(slot.shape, slot.shape + slot.rank, size_t(1),
                         std::multiplies());
}

Session::Session(Settings given) : settings(std::move(given)) {
  ampc_trainer *created = nullptr;
  check(ampc_trainer_create(settings.device.c_str(), &created));
  trainer.reset(created);

  std::string options =
      "target=" + std::string(ampc_trainer_target(trainer.get())) + " " +
      settings.options;
  ampc_program *compiled = nullptr;
  check(ampc_compile(settings.source.data(), settings.source.size(),
                     settings.name.c_str(), options.c_str(), &compiled));
  program.reset(compiled);
  check(ampc_trainer_load(trainer.get(), program.get()));

  ampc_overflow_settings overflows{};
  overflows.repair =
      settings.repairs ? AMPC_REPAIR_AND_RELOAD : AMPC_REPAIR_NEVER;
  ampc_overflow_policy *made = nullptr;
  check(ampc_overflow_policy_create(&overflows, &made));
  policy.reset(made);
}

std::vector<ampc_slot> Session::slotsWith(ampc_role role) const {
  std::vector<ampc_slot> slots;
  for (size_t i = 0;
       const ampc_slot *slot = ampc_program_slot(program.get(), i); ++i)
    if (slot->role == role)
      slots.push_back(*slot);
  return slots;
}

void Session::loadWeights(const storage::TensorFile &file,
                          const std::string &path) {
  for (ampc_role role : {AMPC_ROLE_PARAMETER, AMPC_ROLE_BUFFER}) {
    for (const ampc_slot &slot : slotsWith(role)) {
      const storage::StoredTensor *tensor = file.findState(slot.name);
      if (!tensor)
        throw Error(path + " has no tensor named \"" + slot.name + "\"");
      if (!std::ranges::equal(tensor->shape, std::span(slot.shape, slot.rank)))
        throw Error("\"" + tensor->name + "\" in " + path + " is " +
                    tensor->describe() + ", which is not the module's shape");
      std::vector<std::byte> bytes(countOf(slot) *
                                   runtime::byteWidth(slot.type));
      tensor->convert(0, countOf(slot), slot.type, bytes.data());
      check(ampc_trainer_write(trainer.get(), slot.name, bytes.data(),
                               bytes.size()));
    }
  }
}

void Session::randomizeWeights(uint64_t seed) {
  check(ampc_trainer_write(trainer.get(), control::kSeed, &seed, sizeof(seed)));
  int64_t stream = 0;
  for (const ampc_slot &slot : slotsWith(AMPC_ROLE_PARAMETER)) {
    if (slot.rank < 2 || slot.type != AMPC_F32)
      continue;
    std::vector<float> weights(countOf(slot));
    size_t bytes = weights.size() * sizeof(float);
    check(ampc_trainer_read(trainer.get(), slot.name, weights.data(), bytes));
    if (std::ranges::any_of(weights, [](float weight) { return weight != 0; }))
      continue;
    // No step has a counter of -1, so dropout never repeats these numbers.
    ampc_random_uniform(int64_t(seed), -1, ++stream, weights.data(),
                        weights.size());
    auto count = double(weights.size());
    double fans = count / double(slot.shape[0]) +
                  count / double(slot.shape[slot.rank - 1]);
    for (float &weight : weights)
      weight = float((2 * weight - 1) * std::sqrt(6 / fans));
    check(ampc_trainer_write(trainer.get(), slot.name, weights.data(), bytes));
  }
}

void Session::setLearningRate(float rate) {
  for (const ampc_slot &slot : slotsWith(AMPC_ROLE_HYPERPARAMETER)) {
    float value =
        std::string_view(slot.name).ends_with(":lr") ? rate : read(slot.name);
    check(ampc_trainer_write(trainer.get(), slot.name, &value, sizeof(value)));
  }
}

std::optional<int64_t> Session::scheduledUpdates() const {
  int64_t count = 0;
  check(ampc_trainer_scheduled_updates(trainer.get(), program.get(), &count));
  return count < 0 ? std::nullopt : std::optional(count);
}

float Session::read(const char *name) const {
  float value = 0;
  check(ampc_trainer_read(trainer.get(), name, &value, sizeof(value)));
  return value;
}

void Session::restore(const std::string &path) {
  check(ampc_trainer_restore(trainer.get(), program.get(), path.c_str()));
}

void Session::save(const std::string &path,
                   std::span<const ampc_named_tensor> extras) {
  check(ampc_trainer_save(trainer.get(), program.get(), path.c_str(),
                          extras.data(), extras.size()));
}

ampc_verdict Session::step(int64_t number, std::span<const ampc_tensor> batch) {
  std::vector<ampc_tensor> staged(batch.size());
  check(ampc_trainer_stage(trainer.get(), batch.data(), batch.size(),
                           staged.data()));
  ampc_batch inputs{staged.data(), staged.size(), nullptr, 0};
  ampc_overflow_context context{};
  context.step = number;
  context.batch = &inputs;
  ampc_overflow_report report{};
  auto showMessages = [&] {
    for (const ampc_message &message :
         std::span(report.messages, report.message_count))
      settings.report(message.text);
  };
  if (ampc_probe_is_due(program.get(), number)) {
    check(ampc_trainer_probe(trainer.get(), program.get(), policy.get(),
                             &context, &report));
    showMessages();
  }
  check(ampc_trainer_step(trainer.get(), program.get(), staged.data(),
                          staged.size(), nullptr, 0));
  while (const char *reason =
             ampc_trainer_fallback(trainer.get(), fallbacksReported)) {
    Progress::say(std::string("warning: ") + reason);
    ++fallbacksReported;
  }
  ampc_verdict status;
  Handle<ampc_error> fault(ampc_trainer_verdict(trainer.get(), &status),
                           ampc_error_destroy);
  check(ampc_trainer_handle_overflow(trainer.get(), program.get(), policy.get(),
                                     &context, &report));
  showMessages();
  // An assertion that a value is finite may have failed only because of f16.
  if (fault && report.repaired)
    settings.report(ampc_error_message(fault.get()));
  else
    check(fault.release());
  return status;
}

} // namespace ampc::run
