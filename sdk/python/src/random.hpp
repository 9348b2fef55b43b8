// What Python code draws on when it names no random stream, and the pass that its layers are in.
#pragma once

#include <mutex>

#include <lockstep/model.hpp>

namespace lockstep::python {

// While it exists, this thread is in that pass.
class InPass {
 public:
  explicit InPass(Pass& pass) noexcept;
  InPass(const InPass&) = delete;
  InPass& operator=(const InPass&) = delete;
  ~InPass();

  // Null outside any.
  [[nodiscard]] static Pass* current() noexcept;

 private:
  Pass* outer_;
};

// Guards the Env's default stream, and every one that Python holds. Take it without the GIL.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_streams();

}  // namespace lockstep::python
