/* exp, log, sin and cos in f32, with the same bits on every device: they use only IEEE 754's basic
 * operations and fma. Each is within 2 units in the last place of the true value. Their results are
 * part of version 1 of the arithmetic, and so never change.
 *
 * Valid as C99, C++, CUDA, HIP and OpenCL C, on the host and on a device. Nothing branches, so a
 * loop of calls vectorises. A program that joins OpenCL sources puts philox.h first. */
#ifndef LOCKSTEP_PLUGIN_ELEMENTARY_H
#define LOCKSTEP_PLUGIN_ELEMENTARY_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#ifdef __OPENCL_VERSION__
#define LKS_FMA_ fma
LKS_INLINE uint32_t lks_bits_of_(float value) { return as_uint(value); }
LKS_INLINE float lks_float_of_(uint32_t bits) { return as_float(bits); }
#else
#include <lockstep/plugin/philox.h>
#ifdef __CUDACC__
#define LKS_FMA_ fmaf
#else
#define LKS_FMA_ __builtin_fmaf
#endif
LKS_INLINE uint32_t lks_bits_of_(float value) {
  uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(bits));
  return bits;
}
LKS_INLINE float lks_float_of_(uint32_t bits) {
  float value = 0;
  __builtin_memcpy(&value, &bits, sizeof(value));
  return value;
}
#endif

/* Adding 1.5 * 2^23 rounds to a whole number, which is then in the low bits. */
#define LKS_ROUNDER_ 12582912.0F
/* log 2, in two parts. The first has so few digits that its multiples are exact. */
#define LKS_LN2_HIGH_ 0.693145751953125F
#define LKS_LN2_LOW_ 1.42860682e-6F

/* e^x = 2^n e^r, with Taylor's series for e^r. */
LKS_INLINE float lks_exp(float x) {
  const float above = x < -104.0F ? -104.0F : x;
  const float within = above > 89.0F ? 89.0F : above;
  const float rounded = LKS_FMA_(within, 1.44269504F, LKS_ROUNDER_);
  const float n = rounded - LKS_ROUNDER_;
  const float r = LKS_FMA_(n, -LKS_LN2_LOW_, LKS_FMA_(n, -LKS_LN2_HIGH_, within));
  float sum = LKS_FMA_(r, 1.0F / 5040, 1.0F / 720);
  sum = LKS_FMA_(r, sum, 1.0F / 120);
  sum = LKS_FMA_(r, sum, 1.0F / 24);
  sum = LKS_FMA_(r, sum, 1.0F / 6);
  sum = LKS_FMA_(r, sum, 0.5F);
  sum = LKS_FMA_(r, sum, 1.0F);
  sum = LKS_FMA_(r, sum, 1.0F);
  /* 2^n is taken in two halves, since it may be no float itself. */
  const uint32_t exponents = lks_bits_of_(rounded) - lks_bits_of_(LKS_ROUNDER_) + 254U;
  return sum * lks_float_of_(exponents / 2 << 23) *
         lks_float_of_((exponents - exponents / 2) << 23);
}

/* log(2^n (1 + f)) = n log 2 + 2 atanh(s), where s = f / (2 + f) and 2 s = f - s f. */
LKS_INLINE float lks_log(float x) {
  const uint32_t root_of_half = 0x3F3504F3U;
  const float normal = x * (x < 1.17549435e-38F ? 8388608.0F : 1.0F);
  const uint32_t moved = lks_bits_of_(normal) + (0x3F800000U - root_of_half);
  const float n = (float)((int32_t)(moved >> 23) - (x < 1.17549435e-38F ? 150 : 127));
  const float f = lks_float_of_((moved & 0x007FFFFFU) + root_of_half) - 1.0F;
  const float s = f / (2.0F + f);
  const float square = s * s;
  float sum = LKS_FMA_(square, 2.0F / 9, 2.0F / 7);
  sum = LKS_FMA_(square, sum, 2.0F / 5);
  sum = LKS_FMA_(square, sum, 2.0F / 3);
  const float of_fraction = LKS_FMA_(s, LKS_FMA_(square, sum, -f), f);
  const float result = LKS_FMA_(n, LKS_LN2_HIGH_, LKS_FMA_(n, LKS_LN2_LOW_, of_fraction));
  const float infinity = lks_float_of_(0x7F800000U);
  const float unless_positive = x == 0 ? -infinity : lks_float_of_(0x7FC00000U);
  const float if_positive = x < infinity ? result : x;
  return x > 0 ? if_positive : unless_positive;
}

/* sin(pi x + quarters pi / 2), from Taylor's series at the nearest multiple of pi / 2. */
LKS_INLINE float lks_shifted_sinpi_(float x, uint32_t quarters) {
  const float rounded = LKS_FMA_(x, 2.0F, LKS_ROUNDER_);
  const float r = LKS_FMA_(rounded - LKS_ROUNDER_, -0.5F, x);
  const float square = r * r;
  float sine = LKS_FMA_(square, 0.0821458866F, -0.599264529F);
  sine = LKS_FMA_(square, sine, 2.55016404F);
  sine = LKS_FMA_(square, sine, -5.16771278F);
  sine = LKS_FMA_(r, 3.14159265F, r * square * sine);
  float cosine = LKS_FMA_(square, -0.0258068914F, 0.23533063F);
  cosine = LKS_FMA_(square, cosine, -1.33526277F);
  cosine = LKS_FMA_(square, cosine, 4.05871213F);
  cosine = LKS_FMA_(square, cosine, -4.9348022F);
  cosine = LKS_FMA_(square, cosine, 1.0F);
  const uint32_t quadrant = lks_bits_of_(rounded) + quarters;
  return lks_float_of_(lks_bits_of_((quadrant & 1U) != 0 ? cosine : sine) ^ (quadrant & 2U) << 30);
}

/* sin(pi x) and cos(pi x), for |x| up to 2^21. */
LKS_INLINE float lks_sinpi(float x) { return lks_shifted_sinpi_(x, 0); }
LKS_INLINE float lks_cospi(float x) { return lks_shifted_sinpi_(x, 1); }
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#undef LKS_FMA_
#undef LKS_ROUNDER_
#undef LKS_LN2_HIGH_
#undef LKS_LN2_LOW_

#endif
