#include <csignal>

#include <lockstep/detail/backend.hpp>

#include "support/ranks.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

// Each result is large enough to be spread over the pool.
std::vector<std::vector<float>> compute(int threads) {
  const Env env({.backend = "cpu", .threads = threads});
  const Tensor a = normal(env, {600, 700});
  const Tensor b = normal(env, {700, 530});
  const Tensor labels = cast(uniform(env, {600}, 0, 700), Type::i64);
  const Tensor thin = matmul(normal(env, {61, 258}), normal(env, {1100, 258}), Transpose::b);
  std::vector<std::vector<float>> results;
  for (const Tensor& result :
       {thin, matmul(a, b), matmul(a, a, Transpose::a), matmul(b, b, Transpose::b), sum(a),
        sum(a, 0), sum(a, 1), softmax_cross_entropy(a, labels), dropout(a, 0.5, env.random())}) {
    results.push_back(result.to_vector());
  }
  return results;
}

TEST(CpuThreads, DoNotChangeAnyBit) {
  const auto expected = compute(1);
  for (const int threads : {2, 3, 8}) {
    EXPECT_TRUE(compute(threads) == expected) << threads;
  }
}

TEST(CpuMatmul, GivesTheSameBitsAtAnyAlignment) {
  const Env env({.backend = "cpu"});
  const auto shifted = [&](const Tensor& x) {
    return copy(x,
                into(empty(env, {x.elements() + 1}).slice(1, x.elements() + 1).reshape(x.shape())));
  };
  for (const auto& [m, n, k] : {std::array{33, 70, 100}, {32, 131, 259}}) {
    const Tensor a = normal(env, {m, k});
    const Tensor b = normal(env, {n, k});
    EXPECT_EQ(matmul(shifted(a), shifted(b), Transpose::b).to_vector(),
              matmul(a, b, Transpose::b).to_vector());
  }
}

TEST(CpuThreads, ALoopOfAPluginRunsOnAllOfThem) {
  const Env env(
      {.backend = "deferred", .plugin_path = BUILD_FOLDER "/tests/plugins", .threads = 4});
  const Tensor y = empty(env, {1});
  Operation(env, "deferred.meet")(Type::f32, {y, 4});
  EXPECT_NO_THROW(y.wait());
}

TEST(CpuThreads, ALargeProductIsOfferedToThePoolInPieces) {
  const Env env({.backend = "cpu"});
  const lks_backend& backend = detail::backend_of(env);
  std::uint64_t pieces = 0;
  const lks_host host{sizeof(lks_host), &pieces, nullptr, [](void*, const char*) { return "auto"; },
                      [](void* total, uint64_t count, void (*)(void*, uint64_t), void*) {
                        *static_cast<std::uint64_t*>(total) += count;
                      }};
  lks_device* device = nullptr;
  lks_stream* stream = nullptr;
  detail::call("", backend.device_open, &host, 0, &device);
  detail::call("", backend.stream_create, device, LKS_STREAM_COMPUTE, &stream);
  const auto next = std::ranges::find(detail::tables_of(env).operations,
                                      std::string_view("lks.matmul"), &lks_operation::name);
  std::array<lks_argument, 8> arguments{};  // No piece is run, so no buffer is needed.
  for (const int size : {3, 4, 5}) arguments.at(size).integer = 1024;
  const lks_call call{sizeof(lks_call), LKS_F32, arguments.data(), next->data};
  detail::call("", next->run, stream, &call);
  EXPECT_GE(pieces, 8);
  backend.stream_destroy(stream);
  backend.device_close(device);
}

TEST(CpuMatmul, GivesTheSameBitsInAStormOfSignals) {
  const auto program = [] {
    const Env env;
    const Tensor a = uniform(env, {32, 784});
    const Tensor b = uniform(env, {784, 256});
    const std::vector<float> expected = matmul(a, b).to_vector();
    std::signal(SIGALRM, [](int) {});
    ualarm(100, 100);
    for (int round = 0; round < 1000; ++round) ASSERT_TRUE(matmul(a, b).to_vector() == expected);
  };
  EXPECT_STATUS(in_new_process(program), 0);
}

}  // namespace
}  // namespace lockstep::test
