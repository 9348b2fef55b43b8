// Submits the operations of a step as one instruction, which a backend can launch as a graph. It
// may change at any time.
//
// Each step is recorded anew, and the backend compares it with the last. So whatever changes from
// step to step takes effect. To keep the changes few, a step's n-th result gets the memory that it
// had in the last step, unless a tensor still refers to that.
//
// What has been recorded is submitted before this thread submits anything else, or waits. Other
// threads know nothing of it, so no code of the user's may run during a recording.
#pragma once

#include <array>
#include <string>
#include <vector>

#include <lockstep/plugin/detail/signature.hpp>
#include <lockstep/runtime.hpp>

namespace lockstep::detail {

// One thread at a time.
class Recorder {
 public:
  struct Call {
    std::string name;
    decltype(lks_operation::run) run;
    const void* data;
    lks_type type;
    std::array<lks_argument, plugin::detail::kMaxArguments> arguments;
  };

  // Records this thread's operations for as long as it exists. With null, it interrupts a
  // recording.
  class Scope {
   public:
    explicit Scope(Recorder* recorder);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Recorder* outer_;
  };

  [[nodiscard]] static bool is_supported(const Runtime& runtime) noexcept;

  // The one that is recording this thread's operations on the Env, or null.
  [[nodiscard]] static Recorder* current(const Runtime& runtime) noexcept;

  // Submits what this thread has recorded. The end of a scope does too, but drops any error.
  static void flush();

  explicit Recorder(Runtime runtime) : runtime_(std::move(runtime)) {}

  [[nodiscard]] Buffer allocate(std::size_t bytes);
  void add(Call call, std::span<const Use> uses);

 private:
  struct Held {
    Buffer buffer;
    Access access;
  };

  void note(const Use& use);

  const Runtime runtime_;
  std::vector<Call> calls_;
  std::vector<Held> uses_;
  std::vector<Buffer> results_;  // In the order of the last step.
  std::size_t next_result_ = 0;
  std::size_t result_bytes_ = 0;  // Of this step so far.
};

}  // namespace lockstep::detail
