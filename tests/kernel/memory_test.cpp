#include <sys/resource.h>

#include <array>
#include <fstream>
#include <limits>

#include "kernel/envs.hpp"
#include "support/ranks.hpp"

namespace lockstep::test {
namespace {

ON_EACH_BACKEND(Memory);

const void* address_of(const Buffer& buffer) {
  const void* address = nullptr;
  buffer.runtime().submit("look", updates(buffer), [&](auto bytes) { address = bytes.data(); });
  buffer.runtime().wait();
  return address;
}

TEST_P(Memory, ThatCannotBeHadIsAnErrorToCarryOnFrom) {
  EXPECT_ERROR(env.allocate(std::numeric_limits<std::size_t>::max()), out_of_memory,
               "18446744073709551615 bytes");
  EXPECT_ERROR(env.allocate(std::size_t{1} << 50U), out_of_memory, "the largest allocation");
  EXPECT_EQ(numbers_in(holding(env, {3})), Numbers{3});
}

TEST_P(Memory, WrongUsesAreRefusedAtTheCall) {
  const Env other(on("cpu"));
  const Buffer x = env.allocate(10);
  EXPECT_ERROR(x.slice(8, 3), invalid_argument, "3 bytes at offset 8", "10 bytes");
  EXPECT_ERROR(x.slice(1, std::numeric_limits<std::size_t>::max()), invalid_argument, "offset 1");
  EXPECT_ERROR(reads<int>(x), invalid_argument, "10 bytes", "4 bytes");
  EXPECT_ERROR(reads<int>(x.slice(1, 4)), invalid_argument, "aligned");
  EXPECT_ERROR(env.copy(x, env.allocate(9)), invalid_argument, "9 bytes", "10");
  EXPECT_ERROR(env.copy(x.slice(0, 4), x.slice(2, 4)), invalid_argument, "overlap");
  EXPECT_ERROR(env.copy(x, other.allocate(10)), invalid_argument, "two different Envs");
  EXPECT_ERROR(env.wait(Buffer()), invalid_argument, "refers to nothing");
}

TEST(Cache, ReusesABlockOnlyOnceItsInstructionsAreDone) {
  const Env env(on("cpu"));
  Gate gate;
  Buffer x = env.allocate(1000);
  const void* address = address_of(x);
  gate.block(x);
  x = {};
  const Buffer meanwhile = env.allocate(1000);
  gate.open();
  EXPECT_NE(address_of(meanwhile), address);
  EXPECT_EQ(address_of(env.allocate(1001)), address);
}

TEST(Cache, GivesWayWhenTheDeviceIsFull) {
  const Env env(on("deferred", 2, {{"deferred.memory", "1048576"}}));
  {
    const Buffer most = env.allocate(768 << 10);
    EXPECT_ERROR(env.allocate(512 << 10), out_of_memory, "524288 bytes", "the device is full");
  }
  // Each needs the memory of the one before, which is cached or still in use.
  for (int i = 0; i < 20; ++i)
    EXPECT_NO_THROW(holding(env, Numbers((i % 2 == 0 ? 640 : 896) << 8)));
}

#if !defined(__SANITIZE_ADDRESS__) && \
    !defined(__SANITIZE_THREAD__)  // These need terabytes of address space.
TEST(Cache, RunningOutOfHostMemoryIsAnErrorToCarryOnFrom) {
  const Outcome outcome = in_new_process([] {
    const Env env(on("cpu"));
    EXPECT_EQ(numbers_in(holding(env, {1})), Numbers{1});
    rlim_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const rlim_t bytes = pages * sysconf(_SC_PAGESIZE) + (512U << 20U);
    const rlimit limit{bytes, bytes};
    ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
    std::vector<Buffer> hoard;
    const auto take_all = [&] {
      while (true) hoard.push_back(env.allocate(64 << 20));
    };
    EXPECT_ERROR(take_all(), out_of_memory, "67108864 bytes");
    hoard.clear();
    const Buffer larger = env.allocate(256 << 20);
    env.submit("touch", writes<int>(larger), [](auto values) { values.back() = 2; });
    EXPECT_EQ(numbers_in(larger.slice(larger.size() - 4, 4)), Numbers{2});
  });
  EXPECT_STATUS(outcome, 0);
}
#endif

TEST(Wrap, CallsTheDeleterOnceAfterTheLastInstruction) {
  const Env env(on("cpu"));
  std::array<int, 2> mine{1, 2};
  std::atomic<int> deleted = 0;
  Gate gate;
  {
    const Buffer x = env.wrap(mine.data(), sizeof(mine), [&] { ++deleted; });
    gate.block(x);
    env.submit("add", updates<int>(x), [](auto values) { values[0] += values[1]; });
  }
  EXPECT_EQ(deleted, 0);
  gate.open();
  env.wait();
  EXPECT_EQ(deleted, 1);
  EXPECT_EQ(mine[0], 3);
}

TEST(Wrap, RefusesMemoryThatIsAlreadyABuffer) {
  const Env env(on("cpu"));
  std::array<int, 4> mine{};
  const Buffer x = env.wrap(&mine[1], 8);
  EXPECT_ERROR(env.wrap(&mine[2], 8, [] { ADD_FAILURE(); }), invalid_argument, "overlap");
  EXPECT_ERROR(env.wrap(mine.data(), 5), invalid_argument, "overlap");
  EXPECT_ERROR(env.wrap(nullptr, 4), invalid_argument, "no range");
  EXPECT_NO_THROW(static_cast<void>(env.wrap(&mine[3], 4)));
}

TEST(Wrap, OfMemoryThatWasLetGoFollowsItsPendingInstructions) {
  const Env env(on("cpu"));
  int mine = 0;
  for (int i = 0; i < 1000; ++i)
    env.submit("count", updates<int>(env.wrap(&mine, 4)), [](auto value) { ++value[0]; });
  env.wait();
  EXPECT_EQ(mine, 1000);
}

TEST(Wrap, NeedsABackendThatCan) {
  const Env env(on("deferred"));
  int mine = 0;
  EXPECT_ERROR(env.wrap(&mine, 4), unsupported, "deferred");
}

TEST(Cache, AllBuffersTogetherStayWithinTheHostsMemory) {
  const Env env(on("cpu"));
  std::vector<Buffer> buffers;
  const auto fill_up = [&] {
    while (buffers.size() < 5) buffers.push_back(env.allocate(env.device().memory_bytes / 4));
  };
  EXPECT_ERROR(fill_up(), out_of_memory, "out of host memory");
  buffers.clear();
  EXPECT_EQ(numbers_in(holding(env, {1})), Numbers{1});
}

}  // namespace
}  // namespace lockstep::test
