#include <unistd.h>

#include "support/ranks.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

TEST(CpuMatmul, ThatIsRunningDoesNotCrashAnExit) {
  const auto program = [] {
    const Env env({.backend = "cpu", .threads = 2});
    const Tensor x = ones(env, {1000, 1000});
    matmul(x, x).wait();
    for (int i = 0; i < 50; ++i) matmul(x, x);
    std::atexit([] { usleep(50'000); });
    std::exit(3);
  };
  EXPECT_STATUS(in_new_process(program), 3);
}

TEST(CpuMatmul, WorksInAnExitHandler) {
  const auto program = [] {
    static Tensor x;
    std::atexit([] { _exit(static_cast<int>(max(matmul(x, x)).item())); });
    const Env env({.backend = "cpu"});
    x = ones(env, {70, 70});
    matmul(x, x).wait();
  };
  EXPECT_STATUS(in_new_process(program), 70);
}

}  // namespace
}  // namespace lockstep::test
