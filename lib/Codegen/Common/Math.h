// Transcendental functions of f32 scalars and vectors, as plain arithmetic.
// Each is within a few units in the last place for every argument, and treats
// NaN, the infinities and subnormal numbers as the C library does. A zero may
// lose its sign.

#ifndef AMPC_CODEGEN_COMMON_MATH_H
#define AMPC_CODEGEN_COMMON_MATH_H

#include "Common/Term.h"

namespace ampc::codegen {

Term emitExp(Term x);
Term emitExpm1(Term x);
Term emitLog(Term x);
Term emitLog1p(Term x);
Term emitPow(Term base, Term exponent);
Term emitTanh(Term x);
Term emitErf(Term x);
Term emitSin(Term x);
Term emitCos(Term x);

/// For a target with instructions for math.exp2 and an approximate division.
Term emitExpByExp2(Term x);
Term emitTanhByExp2(Term x);

/// 1 + erf(x), with an absolute error under 2e-7. The relative error is not
/// bounded.
Term emitOnePlusErf(Term x);
Term emitOnePlusErfByExp2(Term x);
/// Errs by about |x| units in the last place, as a rounding of x would make it,
/// and gives zero for a subnormal number.
Term emitRoughExpByExp2(Term x);

// Parts that the functions of f64 share with these.

/// The coefficients start at the constant term.
Term polynomial(Term x, llvm::ArrayRef<double> coefficients);
/// Unlike std::min and std::max, `atMost` and `atLeast` always keep a NaN.
Term atMost(Term x, double limit);
Term atLeast(Term x, double limit);
Term magnitude(Term x);
Term nearest(Term x);
/// Corrects a logarithm of x where x is not positive and finite.
Term withLogLimits(Term logarithm, Term x);
/// Makes base^exponent of e^(exponent * ln |base|).
Term withPowerLimits(Term powerOfSize, Term base, Term exponent);

} // namespace ampc::codegen

#endif // AMPC_CODEGEN_COMMON_MATH_H
