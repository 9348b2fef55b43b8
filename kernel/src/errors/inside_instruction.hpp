#pragma once

namespace lockstep::detail {

// Whether this thread is running an instruction, and so must neither submit nor wait.
class InsideInstruction {
 public:
  InsideInstruction() noexcept { ++depth; }
  InsideInstruction(const InsideInstruction&) = delete;
  InsideInstruction& operator=(const InsideInstruction&) = delete;
  ~InsideInstruction() { --depth; }

  [[nodiscard]] static bool now() noexcept { return depth > 0; }

 private:
  [[gnu::tls_model("initial-exec")]] static inline thread_local int depth = 0;
};

}  // namespace lockstep::detail
