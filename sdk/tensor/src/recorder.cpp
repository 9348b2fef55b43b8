#include <algorithm>
#include <utility>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/recorder.hpp>

namespace lockstep::detail {
namespace {

constexpr std::size_t kMostCalls = 512;

// A recording keeps all its results alive. A step with more spends little of its time on launches.
constexpr std::size_t kMostResultBytes = std::size_t{256} << 20U;

thread_local Recorder* recording = nullptr;

void run_calls(const lks_graphs& graphs, const std::vector<Recorder::Call>& calls,
               lks_stream* stream) {
  graphs.capture_begin(stream);
  try {
    for (const auto& [name, run, data, type, arguments] : calls) {
      const lks_call each{sizeof(lks_call), type, arguments.data(), data};
      call(name, run, stream, &each);
    }
  } catch (...) {
    plugin::ErrorSlot later;
    graphs.capture_end(stream, &later);
    throw;
  }
  call("", graphs.capture_end, stream);
}

}  // namespace

Recorder::Scope::Scope(Recorder* recorder) : outer_(recording) {
  flush();
  recording = recorder;
  if (recorder != nullptr) recorder->next_result_ = recorder->result_bytes_ = 0;
}

Recorder::Scope::~Scope() {
  try {
    flush();
  } catch (...) {  // NOLINT(bugprone-empty-catch): an earlier error is on its way to the caller.
  }
  if (recording != nullptr) recording->results_.resize(recording->next_result_);
  recording = outer_;
}

bool Recorder::is_supported(const Runtime& runtime) noexcept {
  const auto& graphs = tables_of(runtime).graphs;
  return is_asynchronous(runtime) && graphs && graphs->is_enabled(device_of(runtime)) != 0;
}

Recorder* Recorder::current(const Runtime& runtime) noexcept {
  Recorder* own = recording;
  return own != nullptr && own->runtime_ == runtime && own->result_bytes_ <= kMostResultBytes
             ? own
             : nullptr;
}

void Recorder::flush() {
  if (recording == nullptr || recording->calls_.empty()) return;
  const std::vector<Held> held = std::exchange(recording->uses_, {});
  std::vector<Use> uses;
  uses.reserve(held.size());
  for (const auto& [buffer, access] : held) uses.push_back({&buffer, access});
  const Runtime& runtime = recording->runtime_;
  auto run = [graphs = tables_of(runtime).graphs.value_or(lks_graphs{}),
              calls = std::exchange(recording->calls_, {})](const Context& context) {
    run_calls(graphs, calls, context.stream);
  };
  submit(runtime, {"step", Lane::compute, uses, task_of(run)});
}

Buffer Recorder::allocate(std::size_t bytes) {
  result_bytes_ += std::min(bytes, kMostResultBytes + 1);
  if (result_bytes_ > kMostResultBytes) return runtime_.allocate(bytes);
  if (next_result_ == results_.size()) results_.emplace_back();
  Buffer& result = results_[next_result_++];
  if (result.size() != bytes || !is_only_handle(result)) result = runtime_.allocate(bytes);
  return result;
}

// What the recording itself has written needs nothing from before it.
void Recorder::note(const Use& use) {
  const auto known = std::ranges::find(uses_, *use.buffer, &Held::buffer);
  if (known == uses_.end()) return uses_.push_back({*use.buffer, use.access});
  if (known->access == Access::read && use.access != Access::read) known->access = Access::update;
}

void Recorder::add(Call call, std::span<const Use> uses) {
  for (const bool writes : {false, true}) {
    for (const Use& use : uses) {
      if ((use.access == Access::write) == writes) note(use);
    }
  }
  calls_.push_back(std::move(call));
  hold_back(flush);
  if (calls_.size() == kMostCalls) flush();
}

}  // namespace lockstep::detail
