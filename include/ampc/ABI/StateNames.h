// The names of the control states that the compiler adds and the runtime uses.
// docs/ir.md lists them. Checkpoints store them, so they never change.

#ifndef AMPC_ABI_STATENAMES_H
#define AMPC_ABI_STATENAMES_H

namespace ampc::control {

inline constexpr const char *kScale = "amp:scale";
inline constexpr const char *kGrowthTracker = "amp:growth_tracker";
inline constexpr const char *kSeed = "amp:seed";
inline constexpr const char *kCounter = "amp:counter";
inline constexpr const char *kWindow = "amp:window";
/// Holds a `runtime::WindowCondition`.
inline constexpr const char *kWindowCondition = "amp:spoiled";

/// What follows a 16-bit parameter's name in that of its f32 master weight.
inline constexpr char kMasterSuffix[] = ":master";

} // namespace ampc::control

#endif // AMPC_ABI_STATENAMES_H
