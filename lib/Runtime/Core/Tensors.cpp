#include "Tensors.h"

#include <algorithm>

namespace ampc::runtime {

bool TensorType::operator==(const TensorType &other) const {
  return element == other.element && std::ranges::equal(shape, other.shape);
}

size_t TensorType::bytes() const {
  size_t total = byteWidth(element);
  for (int64_t size : shape)
    if (__builtin_mul_overflow(total, size, &total))
      throw Error(str() + " is too large for any memory");
  return total;
}

std::string TensorType::str() const {
  static constexpr std::array kNames = {"f32", "f16", "bf16",
                                        "i64", "i32", "i1"};
  std::string text = "tensor<";
  for (int64_t size : shape)
    text += std::to_string(size) + "x";
  return text + kNames.at(element) + ">";
}

std::string describe(ampc_role role, std::string_view name) {
  std::string kind = role == AMPC_ROLE_INPUT    ? "input"
                     : role == AMPC_ROLE_OUTPUT ? "output"
                                                : "state";
  // An unnamed argument is already called "input 0".
  if (name.starts_with(kind + " "))
    return std::string(name);
  return kind + " \"" + std::string(name) + "\"";
}

TensorType checkedTypeOf(const ampc_tensor &tensor, ampc_role role,
                         std::string_view name) {
  auto refuse = [&](const std::string &problem) {
    return Error(describe(role, name) + " has " + problem);
  };
  if (byteWidth(tensor.type) == 0)
    throw refuse("the unknown element type " + std::to_string(tensor.type));
  if (tensor.rank < 0)
    throw refuse("a negative rank");
  if (tensor.rank > 0 && !tensor.shape)
    throw refuse("a NULL shape");
  TensorType type{tensor.type, {tensor.shape, size_t(tensor.rank)}};
  if (std::ranges::any_of(type.shape, [](int64_t size) { return size < 1; }))
    throw refuse("an empty or negative dimension: " + type.str());
  return type;
}

void checkType(TensorType declared, TensorType found, ampc_role role,
               std::string_view name) {
  if (declared != found)
    throw Error(describe(role, name) + " is " + found.str() +
                ", but the program declares " + declared.str());
}

void checkCount(size_t declared, size_t found, const char *what) {
  if (declared != found)
    throw Error("the program has " + std::to_string(declared) + " " + what +
                ", but the step was given " + std::to_string(found));
}

std::byte *checkedOperand(Device &device, const Slot &slot,
                          const ampc_tensor &tensor) {
  checkType({slot.type, slot.shape},
            checkedTypeOf(tensor, slot.role, slot.name), slot.role, slot.name);
  device.checkOperand(tensor.data, byteWidth(slot.type),
                      [&] { return describe(slot.role, slot.name); });
  return static_cast<std::byte *>(tensor.data);
}

std::byte *checkedGradient(Device &device, const Slot &slot,
                           const ampc_tensor &tensor) {
  auto name = [&] {
    return "the gradient of " + describe(slot.role, slot.name);
  };
  device.checkOperand(tensor.data, sizeof(float), name);
  TensorType expected{AMPC_F32, slot.shape},
      found = checkedTypeOf(tensor, slot.role, slot.name);
  if (found != expected)
    throw Error(name() + " is " + found.str() + ", but must be " +
                expected.str());
  return static_cast<std::byte *>(tensor.data);
}

} // namespace ampc::runtime
