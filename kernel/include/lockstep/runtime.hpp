// Allocating, submitting and waiting.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include <lockstep/access.hpp>
#include <lockstep/buffer.hpp>
#include <lockstep/detail/task.hpp>
#include <lockstep/events.hpp>
#include <lockstep/plugin/abi.h>
#include <lockstep/random.hpp>
#include <lockstep/settings.hpp>

namespace lockstep {

namespace detail {

struct Core;

// Submits an instruction in the scheduler's own form.
void submit(const Runtime& runtime, const Instruction& instruction);

}  // namespace detail

enum class Phase : std::uint8_t { running, closing, closed, aborted };

// A handle on an Env, which is itself one. Copies are cheap, and stay usable after the Env's end.
//
// Any thread may call any method. Submitting or waiting inside an instruction is an error.
class Runtime {
 public:
  // Device memory with unspecified contents. Throws ErrorCode::out_of_memory, and changes nothing,
  // if there is not enough even once pending instructions have given theirs back.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;

  // Device memory that the caller owns. `deleter` runs once, on any thread, when the last Buffer is
  // gone and the last instruction has finished; it must not throw, submit or wait. Memory that
  // overlaps an earlier wrap or allocation is refused, and then `deleter` is not called.
  [[nodiscard]] Buffer wrap(void* address, std::size_t bytes,
                            std::function<void()> deleter = {}) const;

  // Runs a host function on a worker, ordered by the buffers that it uses:
  //
  //   env.submit("double", reads<float>(x), writes<float>(y), [](auto from, auto to) { ... });
  //
  // The function comes last, and gets a std::span for each use. If the host cannot address the
  // device's memory, the spans are copies. An exception fails the instruction.
  template <class... UsesThenFunction>
  void submit(std::string_view name, UsesThenFunction&&... arguments) const {
    static_assert(sizeof...(arguments) > 0, "the last argument must be a function");
    submit_function(name, std::forward_as_tuple(std::forward<UsesThenFunction>(arguments)...),
                    std::make_index_sequence<sizeof...(arguments) - 1>{});
  }

  // Each needs two sides of one size. write takes a copy of the bytes and returns at once; read
  // waits as wait(from) does. The sides of a copy must not overlap.
  void write(const Buffer& to, std::span<const std::byte> from) const;
  void read(std::span<std::byte> to, const Buffer& from) const;
  void copy(const Buffer& to, const Buffer& from) const;

  // Waits for the instructions that write the buffer, and for no others. Throws an
  // InstructionError if one of them, or one that they depend on, has failed.
  void wait(const Buffer& buffer) const;

  // Waits for all that has been submitted. Throws the first failure that nobody has seen yet.
  void wait() const;

  // The default stream, which follows from the seed. One thread at a time.
  [[nodiscard]] RandomStream& random() const noexcept;

  // The life-cycle events are named in env.hpp.
  [[nodiscard]] Events& events() const noexcept;

  [[nodiscard]] const Settings& settings() const noexcept;
  [[nodiscard]] const lks_device_info& device() const noexcept;
  [[nodiscard]] Phase phase() const noexcept;

  // How many threads compute at once, a helping submitter included.
  [[nodiscard]] int threads() const noexcept;

  // Writes one line to standard error, if the `log_level` setting lets it through.
  void log(LogLevel level, std::string_view message) const noexcept;

  friend bool operator==(const Runtime&, const Runtime&) = default;

 protected:
  explicit Runtime(std::shared_ptr<detail::Core> core) : core_(std::move(core)) {}

 private:
  friend struct detail::Internals;

  template <class T>
  static std::span<T> span_of(const detail::Binding& binding) {
    return {reinterpret_cast<T*>(binding.host), binding.size / sizeof(T)};
  }

  template <class Arguments, std::size_t... Index>
  void submit_function(std::string_view name, Arguments arguments,
                       std::index_sequence<Index...> /*uses*/) const {
    const std::array<Use, sizeof...(Index)> uses{std::get<Index>(arguments)...};
    auto call = [function = std::get<sizeof...(Index)>(std::move(arguments))](
                    [[maybe_unused]] const detail::Context& context) mutable {
      function(
          span_of<typename std::remove_cvref_t<std::tuple_element_t<Index, Arguments>>::Element>(
              context.bindings[Index])...);
    };
    detail::submit(*this, {name, detail::Lane::host, uses, detail::task_of(call)});
  }

  std::shared_ptr<detail::Core> core_;
};

}  // namespace lockstep
