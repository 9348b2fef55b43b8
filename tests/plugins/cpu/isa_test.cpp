#include <random>

#include "support/surroundings.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

Env env_with(const std::string& isa) {
  return Env({.backend = "cpu", .threads = 2, .plugin_options = {{"cpu.isa", isa}}});
}

TEST(CpuIsa, IsTheWidestThatTheOptionAndTheProcessorAllow) {
  const std::string features = read_file("/proc/cpuinfo");
  const auto name = [](const char* isa) { return std::string(env_with(isa).device().name); };
  EXPECT_TRUE(has_all(name("portable"), {"portable"}));
  EXPECT_TRUE(has_all(name("avx2"), {has_all(features, {" avx2 "}) ? "AVX2" : "portable"}));
  EXPECT_TRUE(
      has_all(name("avx512"), {has_all(features, {" avx512vl "}) ? "AVX-512" : name("avx2")}));
  EXPECT_EQ(name("auto"), name("avx512"));
  EXPECT_ERROR(env_with("sse"), invalid_setting, "\"sse\"", "avx2 or portable");
}

// The sizes reach every edge of tiles, strips and blocks.
TEST(CpuMatmul, IsOneChainForEachElementAtAnyShapeAndLayout) {
  std::mt19937 random(1);  // NOLINT(*-msc*-cpp,bugprone-random-generator-seed): it must repeat.
  const auto size = [&](std::int64_t most) {
    return 1 + static_cast<std::int64_t>(random() % most);
  };
  for (const char* isa : {"auto", "avx2", "portable"}) {
    const Env env = env_with(isa);
    for (int round = 0; round < 60; ++round) {
      const std::int64_t m = size(round % 3 == 0 ? 1500 : 40);
      const std::int64_t n = size(round % 3 == 1 ? 1500 : 150);
      const std::int64_t k = size(round % 5 == 0 ? 2500 : 100);
      const bool flip_a = round % 2 == 1;
      const bool flip_b = round / 2 % 2 == 1;
      const Tensor a = normal(env, flip_a ? Shape{k, m} : Shape{m, k});
      const Tensor b = normal(env, flip_b ? Shape{n, k} : Shape{k, n});
      const auto c = matmul(a, b, static_cast<Transpose>(round % 4)).to_vector();
      const auto left = a.to_vector();
      const auto right = b.to_vector();
      for (std::int64_t i = m * n - 1; i >= 0; i -= size(m * n / 200 + 1)) {
        float chain = 0;
        for (std::int64_t p = 0; p < k; ++p)
          chain = std::fma(left[flip_a ? p * m + i / n : i / n * k + p],
                           right[flip_b ? i % n * k + p : p * n + i % n], chain);
        ASSERT_EQ(c[i], chain) << isa << ": element " << i << " of " << m << " x " << n << " x "
                               << k;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::test
