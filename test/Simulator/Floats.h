// The narrow float types, as bit patterns.

#ifndef AMPC_TEST_SIMULATOR_FLOATS_H
#define AMPC_TEST_SIMULATOR_FLOATS_H

#include <cstdint>

#pragma GCC visibility push(default)
namespace sim {

float widenHalf(uint16_t bits);
float widenBrain(uint16_t bits);
/// Round to the nearest, with ties to even. A NaN becomes 0x7fff.
uint16_t roundToHalf(double value);
uint16_t roundToBrain(double value);

/// Of E5M2, or else E4M3. Rounding saturates.
uint16_t fp8ToHalf(uint8_t bits, bool isE5M2);
uint8_t roundToFp8(float value, bool isE5M2);

} // namespace sim
#pragma GCC visibility pop

#endif // AMPC_TEST_SIMULATOR_FLOATS_H
