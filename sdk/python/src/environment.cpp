#include "environment.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>

#include <lockstep/detail/backend.hpp>
#include <lockstep/env.hpp>

#include "errors.hpp"
#include "module.hpp"

namespace lockstep::python {
namespace {

using Clock = std::chrono::steady_clock;

// How long an exit waits for a collective that does not move.
constexpr std::chrono::seconds kPatienceAtExit{5};

// Guarded by the GIL, and never destroyed: threads may use it while the process exits.
struct Session {
  Options options;
  std::shared_ptr<Env> env;  // Null before the start and after the exit.
  pid_t process = 0;
  bool is_over = false;
  nb::object on_start;
};
Session& session = *new Session;
std::atomic<const Runtime*> started{nullptr};

// Gives up on peers, for the thread that ends the interpreter.
class ExitWatch {
 public:
  void check() {
    const detail::Activity activity = detail::activity_of(runtime());
    const std::uint64_t progress = activity.completed + activity.moves;
    if (std::exchange(progress_, progress) != progress || !activity.is_oldest_collective)
      since_ = Clock::now();
    if (Clock::now() - since_ < kPatienceAtExit) return;
    throw Error(ErrorCode::timeout,
                fmt::format("the program has ended, but a peer has not come to its \"{}\" within "
                            "{} s. To wait for that, end with lockstep.env.close().",
                            activity.oldest, kPatienceAtExit.count()));
  }

 private:
  std::uint64_t progress_ = 0;
  Clock::time_point since_ = Clock::now();
};
thread_local ExitWatch* exit_watch = nullptr;

void interrupt() {
  if (exit_watch != nullptr) exit_watch->check();
  const Locked gil;
  handle_signals();
}

// Its destructor is the normal shutdown.
void shut_down(std::shared_ptr<Env> env) {
  const Unlocked guard;
  env.reset();
}

// It keeps the GIL while the Env starts, so that no other thread changes a variable meanwhile.
const Runtime& start() {
  const Locked gil;
  if (const Runtime* other = started) return *other;
  auto env = std::make_shared<Env>(session.options);
  session.process = getpid();
  const Runtime* handle = started = new Runtime(*env);
  if (session.is_over) {
    shut_down(std::move(env));
  } else {
    session.env = std::move(env);
    if (session.on_start)
      call(session.on_start, handle->settings().backend, detail::seeding_of(*handle).setting);
  }
  return *handle;
}

void set_backend(const std::string& name) {
  if (const Runtime* running = started) {
    refuse(
        fmt::format("set_backend(\"{}\") comes too late: the Env has started, on the {} backend. "
                    "Call it before the first use of Lockstep.",
                    name, running->settings().backend));
  }
  session.options.backend = name;
}

// Waits for all the work, as long as Ctrl-C and the peers allow.
void finish_work(Env& env) {
  ExitWatch watch;
  exit_watch = &watch;
  try {
    unlocked([&] { env.wait(); });
    exit_watch = nullptr;
  } catch (const InstructionError&) {  // It is thrown once all has ended.
    exit_watch = nullptr;
    throw;
  } catch (const Error&) {
    exit_watch = nullptr;
    unlocked([&] { env.abort(); });
    throw;
  }
}

// Returns what has gone wrong, or None.
nb::object end(bool is_abnormal) {
  session.is_over = true;
  nb::object failure = nb::none();
  if (session.env && session.process == getpid()) {
    std::shared_ptr<Env> env = std::exchange(session.env, nullptr);
    try {
      if (is_abnormal) unlocked([&] { env->abort(); });
      if (env->phase() == Phase::running) finish_work(*env);
    } catch (const Error&) {
      failure = exception_of(std::current_exception());
    }
    shut_down(std::move(env));
  }
  detail::set_interruption(nullptr);
  note_interpreter_ending();
  PythonError::forget_all();
  release_dropped();
  return failure;
}

// The work is awaited first, since a shutdown cannot be interrupted.
void close() {
  static_cast<void>(runtime());
  const std::shared_ptr<Env> env = session.env;
  if (!env || env->phase() != Phase::running) return;
  const Unlocked guard;
  try {
    env->wait();
  } catch (const InstructionError&) {
    env->abort();
    throw;
  }
  env->close();
}

void abort() {
  if (const std::shared_ptr<Env> env = session.env) unlocked([&] { env->abort(); });
}

// Python gives its exit hooks no say in the status. glibc lets a handler call exit once more, and
// then goes on with the other handlers.
void fail_at_exit(int status) {
  static int instead = 0;
  instead = status;
  on_exit(
      [](int given, void*) {
        if (given == 0) std::exit(instead);
      },
      nullptr);
}

struct Handle {};

}  // namespace

const Runtime& runtime() {
  const Runtime* running = started.load(std::memory_order_acquire);
  return running != nullptr ? *running : start();
}

void bind_environment(nb::module_& module) {
  detail::set_interruption(interrupt);
  module.def("set_backend", set_backend, "name"_a);
  module.def("on_start", [](nb::callable function) { session.on_start = std::move(function); });
  module.def("end", end, nb::sig("def end(is_abnormal: bool, /) -> BaseException | None"));
  module.def("fail_at_exit", fail_at_exit);
  module.def("log", [](const std::string& message) { runtime().log(LogLevel::info, message); });
  module.def("warn", [](const std::string& message) { runtime().log(LogLevel::warning, message); });

  nb::class_<Handle>(module, "Env", "The process's backend, workers and memory: `lockstep.env`.")
      .def_prop_ro(
          "has_started", [](Handle) { return started != nullptr; },
          "Whether anything has used it. Asking does not start it.")
      .def_prop_ro("backend", [](Handle) { return runtime().settings().backend; })
      .def_prop_ro(
          "device", [](Handle) { return runtime().settings().device; },
          "The device's number within its backend.")
      .def_prop_ro("seed", [](Handle) { return runtime().settings().seed; })
      .def_prop_ro("threads", [](Handle) { return runtime().threads(); })
      .def(
          "wait", [](Handle) { runtime().wait(); }, Unlock(),
          "Waits for all that has been submitted. Raises the first failure that nobody has seen.")
      .def(
          "close", [](Handle) { close(); },
          "Finishes the work, meets the other ranks, and raises any failure.")
      .def(
          "abort", [](Handle) { abort(); },
          "Drops the pending work, and makes the other ranks' collectives fail.")
      .def("__repr__", [](Handle) -> std::string {
        if (started == nullptr) return "<lockstep.env, not started>";
        const Settings& settings = runtime().settings();
        return fmt::format("<lockstep.env on {}:{}>", settings.backend, settings.device);
      });
  module.attr("env") = Handle();
}

}  // namespace lockstep::python
