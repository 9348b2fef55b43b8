// The product of a few rows with a transposed matrix, as in a layer's forward pass on one shard.
//
// sgemm would rearrange the whole matrix anew for each shard. This rearranges the rows instead, and
// reads the matrix once, where it is.
#pragma once

#include <cstdint>

namespace lockstep::cpu {

// c[m][n] = a[m][k] b[n][k], where the rows of c are `stride` apart. Each result is one chain of
// fused multiply-adds, in the order of k. False, with nothing done, unless the processor has those
// and the shape gains by it.
[[nodiscard]] bool multiply_thin(float* c, std::int64_t stride, const float* a, const float* b,
                                 std::int64_t m, std::int64_t n, std::int64_t k);

}  // namespace lockstep::cpu
