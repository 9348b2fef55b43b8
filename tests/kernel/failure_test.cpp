#include <stdexcept>

#include "kernel/envs.hpp"

namespace lockstep::test {
namespace {

ON_EACH_BACKEND(Failure);

void fail_writing(const Buffer& buffer, const char* name = "broken") {
  buffer.runtime().submit(name, writes(buffer), [](auto) { throw std::domain_error("no luck"); });
}

TEST_P(Failure, SurfacesWhereAResultIsAwaitedWithTheNameAndTheCause) {
  const Buffer x = env.allocate(4);
  fail_writing(x, "my {name} %s");
  try {
    env.wait(x);
    FAIL();
  } catch (const InstructionError& error) {
    EXPECT_STREQ(error.what(), "instruction \"my {name} %s\" failed: no luck");
    EXPECT_EQ(error.instruction(), "my {name} %s");
    EXPECT_THROW(std::rethrow_exception(error.cause()), std::domain_error);
  }
}

TEST_P(Failure, SkipsDependantsAndSparesUnrelatedWork) {
  const Buffer x = env.allocate(4);
  const Buffer y = env.allocate(4);
  const Buffer z = holding(env, {1});
  fail_writing(x);
  env.submit("dependant", reads(x), reads(z), writes(y), [](auto...) { ADD_FAILURE(); });
  env.submit("unrelated", updates<int>(z), [](auto value) { ++value[0]; });
  EXPECT_ERROR(env.wait(y), failed, "broken", "no luck");
  EXPECT_EQ(numbers_in(z), Numbers{2});
}

TEST_P(Failure, StaysUntilTheBytesAreOverwritten) {
  const Buffer x = env.allocate(8);
  fail_writing(x);
  env.copy(x.slice(0, 4), holding(env, {5}));
  EXPECT_EQ(numbers_in(x.slice(0, 4)), Numbers{5});
  EXPECT_ERROR(env.wait(x), failed, "broken");
  EXPECT_ERROR(env.wait(x), failed, "broken");
  env.copy(x.slice(4, 4), holding(env, {6}));
  EXPECT_EQ(numbers_in(x), (Numbers{5, 6}));
}

TEST_P(Failure, DoesNotComeBackWithReusedMemory) {
  fail_writing(env.allocate(4));
  EXPECT_ERROR(env.wait(), failed, "broken");
  EXPECT_NO_THROW(env.wait(env.allocate(4)));
}

TEST_P(Failure, OfAnEmptyBufferSurfacesToo) {
  const Buffer nothing = env.allocate(0);
  fail_writing(nothing);
  EXPECT_ERROR(env.wait(nothing), failed, "broken");
}

TEST_P(Failure, ThatNobodyAwaitedIsThrownByClose) {
  env.submit("forgotten", [] { throw 42; });
  EXPECT_ERROR(env.close(), failed, "forgotten", "no std::exception");
}

TEST_P(Failure, ThatWasSeenIsNotReportedAgain) {
  const Buffer x = env.allocate(4);
  fail_writing(x);
  EXPECT_ERROR(env.wait(x), failed, "broken");
  EXPECT_NO_THROW(env.close());
}

TEST_P(Failure, ThatNobodyAwaitedIsLoggedByTheDestructor) {
  testing::internal::CaptureStderr();
  {
    const Env other(on(GetParam()));
    fail_writing(other.allocate(4), "first");
    fail_writing(other.allocate(4), "second");
  }
  EXPECT_TRUE(has_all(testing::internal::GetCapturedStderr(),
                      {"lockstep: error: instruction \"first\" failed: no luck", "\"second\""}));
}

TEST(Failures, BeyondWhatTheLogKeepsAreStillReported) {
  Env env(on("cpu"));
  std::vector<Buffer> buffers(100);
  for (Buffer& buffer : buffers) fail_writing(buffer = env.allocate(4));
  const Buffer all_done = env.allocate(0);
  for (const Buffer& buffer : buffers)
    env.submit("after", writes(buffer.slice(0, 0)), writes(all_done), [](auto...) {});
  env.wait(all_done);
  const Buffer last = env.allocate(4);
  env.submit("last", reads(all_done), writes(last),
             [](auto...) { throw std::domain_error("no luck"); });
  env.submit("after", writes(last), writes(all_done), [](auto...) {});
  env.wait(all_done);
  for (const Buffer& buffer : buffers) EXPECT_ERROR(env.wait(buffer), failed, "broken");
  EXPECT_ERROR(env.close(), failed, "1 more");
}

}  // namespace
}  // namespace lockstep::test
