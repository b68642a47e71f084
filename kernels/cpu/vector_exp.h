#pragma once

#include <cmath>

// glibc has a vector expf, but declares it only under -ffast-math, which would also drop NaN checks.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
extern "C" __attribute__((simd("notinbranch"))) float expf(float) noexcept;
#endif
