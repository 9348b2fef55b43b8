// Faults of an asynchronous device.
#include "kernel/envs.hpp"
#include "support/ranks.hpp"

namespace lockstep::test {
namespace {

Options with_fault(const char* fault) {
  return on("deferred", 2, {{"deferred.fault", fault}, {"deferred.faulty_copy", "2"}});
}

// Copies the value along a chain of new buffers.
std::vector<Buffer> chain(const Env& env, int length) {
  std::vector<Buffer> buffers{holding(env, {7})};
  for (int i = 0; i < length; ++i) {
    buffers.push_back(env.allocate(4));
    env.copy(buffers[i + 1], buffers[i]);
  }
  return buffers;
}

TEST(AsynchronousDevice, AnErrorThatShowsLateReachesDependantsAlreadyIssued) {
  for (const auto& [fault, cause] :
       {std::pair("fail", "went wrong"), std::pair("refuse", "was refused")}) {
    const Env env(with_fault(fault));
    const auto buffers = chain(env, 20);
    const std::string_view expected = cause;
    EXPECT_ERROR(numbers_in(buffers.back()), failed, "\"copy\"", expected);
    EXPECT_EQ(numbers_in(buffers[1]), Numbers{7});
    EXPECT_EQ(numbers_in(chain(env, 3).back()), Numbers{7});
  }
}

TEST(AsynchronousDevice, ALostDeviceFailsAllLaterWork) {
  const Outcome outcome = in_new_process([] {
    const Env env(with_fault("lose"));
    // Once the loss is known, even an allocation fails.
    EXPECT_ERROR(env.wait(chain(env, 5).back()), device_lost, "fell off the bus");
    EXPECT_ERROR(numbers_in(chain(env, 1).back()), device_lost, "fell off the bus");
  });
  EXPECT_STATUS(outcome, 0);
}

TEST(AsynchronousDevice, SubmittingAndAbortingDoNotWaitForAHungDevice) {
  const Outcome outcome = in_new_process([] {
    Env env(with_fault("hang"));
    const auto buffers = chain(env, 100);
    env.abort();
    EXPECT_ERROR(env.wait(buffers.back()), aborted, "aborted");
  });
  EXPECT_STATUS(outcome, 0);
}

}  // namespace
}  // namespace lockstep::test
