// Elementary functions of f64, for the scalars of an update rule.
//
// They stand for Python's `math`, on whose last bit a branch may depend, as in
// `0.1 ** n < 1e-3`. So all but erf work with about 65 bits and round once.
// That nearly always gives the nearest f64, as the C library does.

#ifndef AMPC_CODEGEN_COMMON_F64MATH_H
#define AMPC_CODEGEN_COMMON_F64MATH_H

#include "Common/Term.h"

namespace ampc::codegen::f64 {

Term emitExp(Term x);
Term emitExpm1(Term x);
Term emitLog(Term x);
Term emitLog1p(Term x);
Term emitPow(Term base, Term exponent);
Term emitTanh(Term x);
Term emitErf(Term x);
Term emitSin(Term x);
Term emitCos(Term x);

} // namespace ampc::codegen::f64

#endif // AMPC_CODEGEN_COMMON_F64MATH_H
