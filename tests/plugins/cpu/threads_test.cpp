#include <omp.h>

#include "support/values.hpp"

namespace lockstep::test {
namespace {

// Each result is large enough to be spread over the pool.
std::vector<std::vector<float>> compute(int threads) {
  const Env env({.backend = "cpu", .threads = threads});
  const Tensor a = normal(env, {600, 700});
  const Tensor b = normal(env, {700, 530});
  const Tensor labels = cast(uniform(env, {600}, 0, 700), Type::i64);
  std::vector<std::vector<float>> results;
  for (const Tensor& result :
       {matmul(a, b), matmul(a, a, Transpose::a), matmul(b, b, Transpose::b), sum(a), sum(a, 0),
        sum(a, 1), softmax_cross_entropy(a, labels), dropout(a, 0.5, env.random())}) {
    results.push_back(result.to_vector());
  }
  return results;
}

TEST(CpuThreads, DoNotChangeAnyBit) {
  const auto expected = compute(1);
  for (const int threads : {2, 3, 8}) {
    omp_set_num_threads(threads);
    EXPECT_TRUE(compute(threads) == expected) << threads;
  }
}

TEST(CpuThreads, MatmulLeavesTheCallersOpenMpSetting) {
  Env env({.backend = "cpu"});
  const Tensor x = ones(env, {64, 64});
  env.close();  // From now on, this very thread computes.
  omp_set_num_threads(5);
  EXPECT_EQ(max(matmul(x, x)).item(), 64);
  EXPECT_EQ(omp_get_max_threads(), 5);
}

TEST(CpuMatmul, GivesTheSameBitsAtAnyAlignment) {
  const Env env({.backend = "cpu"});
  const Tensor a = normal(env, {33, 100});
  const Tensor b = normal(env, {70, 100});
  const auto shifted = [&](const Tensor& x) {
    return copy(x,
                into(empty(env, {x.elements() + 1}).slice(1, x.elements() + 1).reshape(x.shape())));
  };
  EXPECT_EQ(matmul(shifted(a), shifted(b), Transpose::b).to_vector(),
            matmul(a, b, Transpose::b).to_vector());
}

}  // namespace
}  // namespace lockstep::test
