#include "Session.h"
#include "Progress.h"

#include "llvm/Support/FormatVariadic.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ampc::run {

using storage::Error;

/// Failures get this many replays at once, and then one in so many steps.
static constexpr double kBurst = 8, kStepsPerReplay = 32;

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

Session::Session(Settings given)
    : settings(std::move(given)), replaysLeft(kBurst) {
  ampc_trainer *created = nullptr;
  check(ampc_trainer_create(settings.device.c_str(), &created));
  trainer.reset(created);
  compile();
}

void Session::compile() {
  ampc_program *compiled = nullptr;
  check(ampc_compile(settings.source.data(), settings.source.size(),
                     settings.name.c_str(), settings.options.c_str(),
                     &compiled));
  ampc_trainer_unload(trainer.get(), program.get());
  program.reset(compiled);
  check(ampc_trainer_load(trainer.get(), program.get()));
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
  check(ampc_trainer_write(trainer.get(), "amp:seed", &seed, sizeof(seed)));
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
  for (const ampc_slot &slot : slotsWith(AMPC_ROLE_HYPERPARAMETER))
    if (std::string_view(slot.name).ends_with(":lr"))
      check(ampc_trainer_write(trainer.get(), slot.name, &rate, sizeof(rate)));
}

float Session::read(const char *name) const {
  float value = 0;
  check(ampc_trainer_read(trainer.get(), name, &value, sizeof(value)));
  return value;
}

void Session::write(const char *name, float value) {
  check(ampc_trainer_write(trainer.get(), name, &value, sizeof(value)));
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
  check(ampc_trainer_step(trainer.get(), program.get(), staged.data(),
                          staged.size(), nullptr, 0));
  while (const char *reason =
             ampc_trainer_fallback(trainer.get(), fallbacksReported)) {
    Progress::say(std::string("warning: ") + reason);
    ++fallbacksReported;
  }
  ampc_verdict status;
  check(ampc_trainer_verdict(trainer.get(), &status));
  ampc_symptom symptom = AMPC_HEALTHY;
  check(ampc_trainer_symptom(trainer.get(), &symptom));
  if (symptom != AMPC_HEALTHY)
    blamesScale = symptom == AMPC_GRADIENT_NOT_FINITE;
  // Only a window's end shows whether its overflow could lower the scale.
  if (status.skipped && blamesScale && status.scale != floor &&
      scaleStaysAt(status.scale)) {
    floor = status.scale;
    owesReplay = true;
  }
  if (symptom != AMPC_HEALTHY)
    examine(number, status, blamesScale);
  blamesScale &= !status.skipped;
  return status;
}

bool Session::mayReplay(int64_t number) {
  auto since = double(number - std::exchange(latestFailure, number));
  replaysLeft = std::min(replaysLeft + since / kStepsPerReplay, kBurst);
  if (replaysLeft < 1)
    return false;
  replaysLeft -= 1;
  return true;
}

bool Session::scaleStaysAt(float scale) const {
  for (const ampc_slot &slot : slotsWith(AMPC_ROLE_CONTROL)) {
    if (slot.name != std::string_view("amp:scale"))
      continue;
    float next = 0;
    check(ampc_trainer_read(trainer.get(), slot.name, &next, sizeof(next)));
    return next == scale;
  }
  return true;
}

static std::string describe(const ampc_finding &finding) {
  constexpr std::array kCauses{"gradient overflow", "forward overflow",
                               "non-finite in fp32 too", "undecided"};
  if (!*finding.op)
    return "undecided: no replay of the batch showed the failure";
  return llvm::formatv("{0}: {1}the {2}{3}{4} at {5}", kCauses[finding.cause],
                       finding.in_gradient ? "the gradient of " : "",
                       finding.op, *finding.name ? " " : "", finding.name,
                       finding.source);
}

void Session::examine(int64_t number, const ampc_verdict &status,
                      bool inGradient) {
  bool isAtFloor = status.scale == floor;
  const ampc_finding *first = nullptr;
  size_t count = 0;
  if (std::exchange(owesReplay, false) || mayReplay(number)) {
    check(ampc_trainer_diagnose(trainer.get(), program.get(), nullptr, &first,
                                &count));
    excusesScale = first->cause == AMPC_FORWARD_OVERFLOW ||
                   first->cause == AMPC_NOT_FINITE_IN_FP32;
  }
  if (inGradient && excusesScale) {
    check(ampc_trainer_excuse_scale(trainer.get()));
    blamesScale = false;
  }

  std::string before = settings.options;
  for (const ampc_finding &finding : std::span(first, count)) {
    if (finding.cause == AMPC_GRADIENT_OVERFLOW && !isAtFloor)
      continue;
    std::string text = describe(finding);
    bool repairs = settings.repairs && *finding.repair;
    if (!reported.insert(text + finding.repair).second)
      continue;
    if (repairs)
      settings.options +=
          std::string(" ") + finding.repair + "=" + finding.name;
    settings.report(llvm::formatv(
        "step {0}: {1} reaches {2:e2}; {3}", number, text, finding.magnitude,
        repairs ? "widened it to f32" : "skipped the update"));
  }
  if (settings.options != before) {
    replaysLeft += 1;
    compile();
  }
}

} // namespace ampc::run
