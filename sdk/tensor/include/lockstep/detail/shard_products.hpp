// A product whose inner axis runs over the samples of several shards. It may change at any time.
#pragma once

#include <lockstep/tensor.hpp>

namespace lockstep::detail {

// lks.matmul_shards of a[shards * k, m] and b[shards * k, n] into c[m, n], all of f32. The caller
// answers for the shapes.
void matmul_shards(const Tensor& a, const Tensor& b, std::int64_t shards, const Tensor& c);

}  // namespace lockstep::detail
