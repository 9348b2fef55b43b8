#include <chrono>
#include <exception>
#include <mutex>
#include <vector>

#include <lockstep/detail/plugins.hpp>
#include <lockstep/env.hpp>
#include <lockstep/os/processors.hpp>

#include "env/core.hpp"
#include "errors/forking.hpp"

namespace lockstep {
namespace detail {
namespace {

constexpr std::chrono::seconds kAbortPatience{5};

std::optional<int> read_threads(const Config& config) {
  const auto threads = config.find("threads");
  if (!threads) return std::nullopt;
  return static_cast<int>(threads->integer(1, os::kMostThreads));
}

std::unique_ptr<Tracer> start_trace(const Config& config, const Settings& settings) {
  const auto path = config.find("trace");
  return path && !path->text.empty() ? std::make_unique<Tracer>(path->text, settings) : nullptr;
}

// For a core that a thread or a device may still be using.
void keep_for_good(const Runtime& runtime) {
  static std::mutex mutex;
  static auto* const kKept = new std::vector<Runtime>;
  const std::scoped_lock lock(mutex);
  kKept->push_back(runtime);
}

std::shared_ptr<Core> make_core(const Options& options) {
  watch_for_forks();
  return {new Core(Config(options), options.window_bytes), [](const Core* core) {
            if (!is_forked_child) delete core;
          }};
}

bool begin_shutdown(Core& core, Phase next) {
  if (is_forked_child) return false;
  Phase running = Phase::running;
  return core.phase.compare_exchange_strong(running, next);
}

// Each step runs whatever the earlier ones threw. Returns the first exception.
std::exception_ptr shut_down(const Runtime& runtime, bool meet_peers) noexcept {
  Core& core = Internals::core(runtime);
  std::exception_ptr first;
  const auto attempt = [&](const auto& step) {
    try {
      step();
    } catch (...) {
      if (first) runtime.log(LogLevel::error, as_error(std::current_exception()).what());
      if (!first) first = std::current_exception();
    }
  };
  if (meet_peers) attempt([&] { core.events[kEnvClosing].emit_to_all(); });
  attempt([&] { core.scheduler.stop(); });
  attempt([&] { runtime.wait(); });
  core.phase = Phase::closed;
  attempt([&] { core.events[kEnvStopped].emit_to_all(); });
  core.events.clear();  // Listeners may hold buffers, and through them the core.
  core.memory.trim();
  if (core.tracer) core.tracer->finish();
  if (core.device.abandoned()) keep_for_good(runtime);
  return first;
}

}  // namespace

Core::Core(const Config& config, std::size_t window_bytes)
    : settings(config.settings()),
      chosen_threads(read_threads(config)),
      seeding{config.find("seed") ? std::optional(settings.seed) : std::nullopt},
      random(settings.seed, "default"),
      pool(chosen_threads.value_or(
               processors.threads(settings.placement.local_size, settings.placement.local_size)),
           chosen_threads.value_or(processors.threads(1, 1))),
      device(Plugin::load(choose_plugin(settings, config)), config, settings,
             std::bind_front(&ParallelLoops::run, &pool.loops)),
      memory(device, pool.waiters),
      tracer(start_trace(config, settings)),
      scheduler(pool, device, memory, window_bytes, tracer.get()) {
  if (tracer) tracer->note_threads(pool.workers.threads());
}

}  // namespace detail

Env::Env(const Options& options)
    : Runtime(detail::make_core(options)), exceptions_at_start_(std::uncaught_exceptions()) {}

Env::~Env() {
  // Inside an instruction, as when a host function calls exit(), the work can never finish.
  if (std::uncaught_exceptions() > exceptions_at_start_ || detail::InsideInstruction::now()) {
    abort();
  } else if (detail::begin_shutdown(detail::Internals::core(*this), Phase::closing)) {
    if (const auto failure = detail::shut_down(*this, false))
      log(LogLevel::error, as_error(failure).what());
  }
}

void Env::close() {
  detail::check_not_forked();
  if (detail::InsideInstruction::now()) {
    throw Error(ErrorCode::invalid_argument, "cannot close an Env inside an instruction");
  }
  const Runtime runtime = *this;  // As in abort.
  if (!detail::begin_shutdown(detail::Internals::core(runtime), Phase::closing)) return;
  if (const auto failure = detail::shut_down(runtime, true)) std::rethrow_exception(failure);
}

void Env::abort() noexcept {
  const Runtime runtime = *this;  // A thread that sees the new phase may destroy the Env.
  detail::Core& core = detail::Internals::core(runtime);
  if (!detail::begin_shutdown(core, Phase::aborted)) return;
  detail::Executor& executor = core.scheduler.executor();
  executor.drop_pending(std::make_exception_ptr(Error(ErrorCode::aborted, "the Env was aborted")));
  try {
    core.events[kEnvAborted].emit_to_all();
  } catch (const std::exception& error) {
    runtime.log(LogLevel::error, error.what());
  }
  const bool idle = core.scheduler.abandon(detail::kAbortPatience);
  if (!idle || core.device.abandoned()) detail::keep_for_good(runtime);
  core.events.clear();
  if (core.tracer) core.tracer->finish();
  for (const auto& failure : executor.failures().take_unseen())
    runtime.log(LogLevel::error, failure->error.what());
}

}  // namespace lockstep
