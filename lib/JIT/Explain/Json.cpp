#include "Json.h"

#include "ampc/JIT/Compiler.h"
#include "llvm/Support/JSON.h"

#include <map>

using namespace llvm;

namespace ampc {

static std::string print(json::Object fields) {
  constexpr int kVersion = 1;
  fields["version"] = kVersion;
  std::string text;
  raw_string_ostream(text) << json::Value(std::move(fields));
  return text;
}

std::string toJson(const Explanation &explanation) {
  json::Array matrixOps, commands, memory, peak;
  for (const Explanation::MatrixOp &op : explanation.matrixOps)
    matrixOps.push_back(json::Object{{"name", op.name},
                                     {"op", op.op},
                                     {"module", op.module},
                                     {"source", op.source},
                                     {"operand_type", op.operandType},
                                     {"result_type", op.resultType},
                                     {"reason", op.reason},
                                     {"fp8", op.fp8},
                                     {"flops", op.flops}});
  for (const runtime::Note &command : explanation.commands)
    commands.push_back(json::Object{{"kind", command.kind},
                                    {"name", command.name},
                                    {"module", command.module},
                                    {"source", command.source},
                                    {"bytes", command.bytes},
                                    {"flops", command.flops},
                                    {"is_recomputed", command.isRecomputed}});
  for (auto [part, mixed, fp32] : explanation.memory)
    memory.push_back(
        json::Object{{"part", part}, {"bytes", mixed}, {"fp32_bytes", fp32}});
  for (const Explanation::Live &tensor : explanation.peak)
    peak.push_back(json::Object{{"module", tensor.module},
                                {"source", tensor.source},
                                {"bytes", tensor.bytes},
                                {"is_gradient", tensor.isGradient}});
  return print(json::Object{{"opt_level", explanation.optLevel},
                            {"matrix_ops", std::move(matrixOps)},
                            {"commands", std::move(commands)},
                            {"memory", std::move(memory)},
                            {"peak", std::move(peak)}});
}

/// JSON has no number that is not finite.
static json::Value numberOrText(double number) {
  if (std::isfinite(number))
    return number;
  return std::isnan(number) ? "nan" : number > 0 ? "inf" : "-inf";
}

static json::Array countExponents(ArrayRef<float> sample) {
  std::map<int, int64_t> counts;
  for (float number : sample)
    if (std::isfinite(number) && number != 0)
      ++counts[std::ilogb(number)];
  json::Array pairs;
  for (auto [exponent, count] : counts)
    pairs.push_back(json::Array{exponent, count});
  return pairs;
}

std::string toJson(const runtime::Readings &readings) {
  json::Array values;
  for (const auto &[probe, least, greatest, sample] : readings.all) {
    json::Object value{{"op", probe->op},
                       {"name", probe->name},
                       {"module", probe->module},
                       {"source", probe->source},
                       {"is_gradient", probe->isGradient},
                       {"is_narrow", probe->isNarrow},
                       {"least", numberOrText(least)},
                       {"greatest", numberOrText(greatest)}};
    if (!probe->isGradient)
      value["predicted"] = {numberOrText(probe->low),
                            numberOrText(probe->high)};
    if (!sample.empty())
      value["exponents"] = countExponents(sample);
    if (auto error = readings.errors.find(probe->name);
        error != readings.errors.end() && !sample.empty() && !probe->isGradient)
      value["error"] = numberOrText(error->second);
    if (auto errors = readings.fp8Errors.find({probe->name, probe->isGradient});
        errors != readings.fp8Errors.end() && !sample.empty())
      value["fp8_error"] = numberOrText(errors->second);
    values.push_back(std::move(value));
  }
  return print(json::Object{{"values", std::move(values)}});
}

} // namespace ampc
