// The scheduler's own form of an instruction, for Lockstep's libraries. It may change at any time.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <string_view>
#include <utility>

#include <lockstep/access.hpp>
#include <lockstep/error.hpp>
#include <lockstep/plugin/abi.h>

namespace lockstep::detail {

// Where an instruction runs. All but the host are streams, numbered as in the ABI.
enum class Lane : std::uint8_t { compute, upload, download, communication, host };

// A use, once submitted.
struct Binding {
  Allocation* allocation;
  lks_buffer device;  // Its memory is null for staging memory and for an empty allocation.
  std::byte* host;    // Null where the host cannot address the bytes.
  std::size_t size;
  Access access;
};

struct Context {
  std::span<const Binding> bindings;  // In the order of the uses.
  lks_stream* stream;                 // Null on the host lane.

  // False while an asynchronous device may still fail an instruction that this one follows. A
  // collective that then gets failed input is failed between two steps.
  bool is_settled;
};

// Numbered as the ABI's request states.
enum class Progress : std::uint8_t { waiting, moving, enqueued, done };

class Task {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  // Does the work or, on an asynchronous stream, enqueues it, and reports failure by throwing.
  // Only on the communication lane may it return anything but done. There it never blocks, is
  // called until it is done, and is never called beside another such task of its Env.
  virtual Progress step(const Context& context) = 0;

  // Communication lane: sleeps until step may have news, but no longer than the limit.
  virtual void idle(std::chrono::nanoseconds /*limit*/) noexcept {}

  // The instruction has failed, or will be skipped because one that it depends on has.
  virtual void fail(const InstructionError& /*error*/) noexcept {}

  // Whether a thread that may be interrupted must leave it to a worker, as long as there are any.
  [[nodiscard]] virtual bool needs_worker() const noexcept { return false; }

  // For a trace: the same on all ranks that take part in one collective. Else 0.
  [[nodiscard]] virtual std::uint64_t collective_id() const noexcept { return 0; }

  // For a trace: the one rank of the job that a message waits for. Else -1.
  [[nodiscard]] virtual int peer() const noexcept { return -1; }
};

// A task of up to this size is built inside its node, and needs no allocation.
inline constexpr std::size_t kInlineTaskBytes = 224;
inline constexpr std::size_t kInlineTaskAlignment = 16;

// Builds a task of type T from a source, which must outlive this and may be moved from.
class TaskMaker {
 public:
  template <class T, class Source>
  static TaskMaker of(Source& source) {
    return TaskMaker(&source, [](void* storage, void* from) -> Task* {
      auto& value = *static_cast<Source*>(from);
      if constexpr (sizeof(T) <= kInlineTaskBytes && alignof(T) <= kInlineTaskAlignment) {
        return new (storage) T(std::move(value));
      } else {
        return new T(std::move(value));
      }
    });
  }

  // Builds the task in `storage`, or on the heap if it does not fit.
  [[nodiscard]] Task* operator()(void* storage) const { return make_(storage, source_); }

 private:
  TaskMaker(void* source, Task* (*make)(void*, void*)) : source_(source), make_(make) {}

  void* source_;
  Task* (*make_)(void*, void*);
};

template <class Function>
class FunctionTask final : public Task {
 public:
  explicit FunctionTask(Function&& function) : function_(std::move(function)) {}

  Progress step(const Context& context) override {
    function_(context);
    return Progress::done;
  }

 private:
  Function function_;
};

// A task that calls function(context).
template <class Function>
TaskMaker task_of(Function& function) {
  return TaskMaker::of<FunctionTask<Function>>(function);
}

struct Instruction {
  std::string_view name;
  Lane lane;
  std::span<const Use> uses;
  TaskMaker task;

  // The task works on the host's memory, as one on the host lane always does, and has no stream.
  bool on_host = lane == Lane::host;
};

}  // namespace lockstep::detail
