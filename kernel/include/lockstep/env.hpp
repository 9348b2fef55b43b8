// The object that owns a backend, its workers and its memory.
#pragma once

#include <string_view>

#include <lockstep/runtime.hpp>
#include <lockstep/settings.hpp>

namespace lockstep {

// The events that an Env emits on the thread that ends it. None has a payload.
inline constexpr std::string_view kEnvClosing = "env_closing";  // close() is about to drain.
inline constexpr std::string_view kEnvStopped = "env_stopped";  // A normal shutdown has drained.
inline constexpr std::string_view kEnvAborted = "env_aborted";  // Pending work is being dropped.

// A program may have several, at once or in turn. Only the first shutdown does anything. After it,
// an instruction runs at once on the thread that submits it.
class Env : public Runtime {
 public:
  // Throws if the backend cannot start. It never falls back to another.
  explicit Env(const Options& options = {});

  Env(const Env&) = delete;
  Env& operator=(const Env&) = delete;

  // Finishes the submitted work, tells the peers that this rank has left, and logs the failures
  // that nobody has seen. It does not wait for the peers. During unwinding, it aborts instead.
  ~Env();

  // Shuts down normally, but also meets the other ranks, and throws on any failure.
  void close();

  // Drops pending work, aborts the communicators, and neither awaits nor tears down an
  // asynchronous device. A host function that is already running gets 5 seconds to return.
  void abort() noexcept;

 private:
  int exceptions_at_start_;
};

}  // namespace lockstep
