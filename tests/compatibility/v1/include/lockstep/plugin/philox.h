/* Frozen at version 1: never edit this copy to follow a change. */

/* Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), the source of all random values.
 * Valid as C99, C++, CUDA, HIP and OpenCL C, on the host and on a device. */
#ifndef LOCKSTEP_PLUGIN_PHILOX_H
#define LOCKSTEP_PLUGIN_PHILOX_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#ifdef __OPENCL_VERSION__
typedef int int32_t;
typedef uint uint32_t;
typedef ulong uint64_t;
#else
#include <stdint.h>
#endif

#if defined(__CUDACC__) || defined(__HIPCC__)
#define LKS_INLINE static inline __attribute__((host, device, always_inline))
#else
#define LKS_INLINE static inline __attribute__((always_inline))
#endif

typedef struct lks_philox_block {
  uint32_t words[4];
} lks_philox_block;

/* The 128-bit counter is `counter` below `stream`; each number gives its low half first. */
LKS_INLINE lks_philox_block lks_philox(uint64_t key, uint64_t stream, uint64_t counter) {
  uint32_t key0 = (uint32_t)key;
  uint32_t key1 = (uint32_t)(key >> 32);
  uint32_t x0 = (uint32_t)counter;
  uint32_t x1 = (uint32_t)(counter >> 32);
  uint32_t x2 = (uint32_t)stream;
  uint32_t x3 = (uint32_t)(stream >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t left = (uint64_t)0xD2511F53U * x0;
    const uint64_t right = (uint64_t)0xCD9E8D57U * x2;
    x0 = (uint32_t)(right >> 32) ^ x1 ^ key0;
    x1 = (uint32_t)right;
    x2 = (uint32_t)(left >> 32) ^ x3 ^ key1;
    x3 = (uint32_t)left;
    key0 += 0x9E3779B9U;
    key1 += 0xBB67AE85U;
  }
  const lks_philox_block block = {{x0, x1, x2, x3}};
  return block;
}

/* The word's top 24 bits as a value in [0, 1). No rounding occurs. */
LKS_INLINE float lks_unit_float(uint32_t word) {
  return (float)(int32_t)(word >> 8) * (1.0F / 16777216.0F);
}
/* NOLINTEND(modernize-*) */

#endif
