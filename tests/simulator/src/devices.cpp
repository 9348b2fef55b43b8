// Starting the runtime, devices and contexts, errors, and loading kernels.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <set>
#include <sstream>
#include <utility>

#include "simulator.hpp"

namespace sim {
namespace {

std::atomic<Flavour> flavour{Flavour::cuda};
std::atomic<bool> unloading{false};
std::array<char, 64> contexts;  // Only their addresses matter.

thread_local int current = -1;  // The runtime answers 0 for none.
thread_local Status last_error = kSuccess;
thread_local bool called_runtime = false;

std::string uuid_text(int physical_device) {
  return "GPU-5100000" + std::to_string(physical_device);
}

// Each entry is a place in `devices` or a UUID. The list ends at the first that is neither.
std::vector<int> narrowed(const std::vector<int>& devices, const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) return devices;
  std::vector<int> kept;
  std::istringstream entries(value);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const std::size_t before = kept.size();
    for (std::size_t i = 0; i < devices.size(); ++i) {
      if (entry == std::to_string(i) || entry == uuid_text(devices[i])) kept.push_back(devices[i]);
    }
    if (kept.size() == before) break;
  }
  return kept;
}

struct Runtime {
  Runtime() : visible(get("devices")) {
    std::iota(visible.begin(), visible.end(), 0);
    visible = flavour == Flavour::cuda
                  ? narrowed(visible, "CUDA_VISIBLE_DEVICES")
                  : narrowed(narrowed(visible, "ROCR_VISIBLE_DEVICES"), "HIP_VISIBLE_DEVICES");
    if (flavour == Flavour::hip && get("load_error") == kNoCode) {
      std::fputs("hipErrorNoBinaryForGpu: no code object for the devices\n", stderr);
      std::abort();
    }
    std::atexit([] { unloading = true; });
  }

  std::vector<int> visible;
  std::mutex mutex;
  std::set<const void*> loaded;  // Guarded by mutex, like the count of contexts.
};

Runtime& runtime() {
  static auto* const kRuntime = new Runtime;
  return *kRuntime;
}

void open_context() {
  current = current_device();
  const std::scoped_lock lock(runtime().mutex);
  set("contexts", get("contexts") | std::int64_t{1} << physical(current));
}

Status obstacle() {
  if (unloading) return kUnloading;
  if (const auto error = get("start_error")) return static_cast<Status>(error);
  return runtime().visible.empty() ? kNoDevice : kSuccess;
}

bool is_device(int device) { return device >= 0 && device < std::ssize(runtime().visible); }

}  // namespace

bool choose(Flavour chosen) noexcept {
  flavour = chosen;
  return true;
}

Status call(const std::function<Status()>& body, bool needs_device) {
  called_runtime = true;
  Status status = obstacle();
  if (status == kSuccess && needs_device) {
    open_context();
    status = sticky_error();
  }
  if (status == kSuccess) status = body();
  if (status != kNotReady) count("calls");
  if (status != kSuccess && (status != kNotReady || flavour == Flavour::hip)) last_error = status;
  return status;
}

bool has_called_runtime() { return called_runtime; }
int current_device() { return std::max(current, 0); }
int physical(int device) { return runtime().visible.at(device); }

void check_not_unloaded(const char* library) {
  if (unloading) breach(std::string(library) + " was called after its exit handlers");
}

void check_current(int device, const char* what) {
  if (device == current_device()) return;
  breach(std::string(what) + " belongs to device " + std::to_string(device) +
         ", but this thread's current device is " + std::to_string(current_device()));
}

std::atomic<Status>& sticky_error() {
  static std::atomic<Status> error{kSuccess};
  return error;
}

Status get_last_error() {
  const Status last = std::exchange(last_error, kSuccess);
  return sticky_error() != kSuccess ? sticky_error().load() : last;
}

const char* describe(Status status) {
  if (status == kOutOfMemory) return "out of memory";
  return status == kInvalidConfiguration ? "invalid configuration argument" : "simulated error";
}

Status get_device_count(int* count) {
  *count = 0;
  const auto body = [&] {
    *count = static_cast<int>(runtime().visible.size());
    return kSuccess;
  };
  return call(body, false);
}

Status get_properties(Properties* properties, int device) {
  const auto body = [&] {
    if (!is_device(device)) return kInvalidDevice;
    const int number = physical(device);
    *properties = {"a simulated GPU",
                   {},
                   static_cast<std::size_t>(get("memory")),
                   number == get("sliced_device") ? 2 : 4,
                   0,
                   0x10 + number,
                   0};
    uuid_text(number).copy(properties->uuid.bytes, sizeof(Uuid));
    return kSuccess;
  };
  return call(body, false);
}

// As for an AMD GPU that has no serial number.
Status get_uuid(Uuid* uuid, int /*device*/) {
  *uuid = {"XX"};
  return kSuccess;
}

Status get_device(int* device) {
  *device = current_device();
  return obstacle();
}

Status set_device(int device) {
  if (obstacle() != kSuccess) return obstacle();
  if (!is_device(device)) return last_error = kInvalidDevice;
  current = device;
  if (flavour == Flavour::cuda) open_context();
  return kSuccess;
}

bool is_loaded(const void* kernel) {
  const std::scoped_lock lock(runtime().mutex);
  return runtime().loaded.contains(kernel);
}

Status load(FunctionAttributes* /*attributes*/, const void* kernel) {
  return call([&] {
    if (const auto error = get("load_error")) return static_cast<Status>(error);
    if (!is_loaded(kernel) && is_collective_running())
      breach("a kernel was loaded while a collective was running");
    const std::scoped_lock lock(runtime().mutex);
    runtime().loaded.insert(kernel);
    return kSuccess;
  });
}

// The driver's two calls, and the one by which a library's HIP runtime is told.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" int hipRuntimeGetVersion(int* version) {
  *version = 60400000;
  return kSuccess;
}

extern "C" int cuCtxGetCurrent(void** context) {
  *context = current >= 0 ? &contexts.at(current) : nullptr;
  return kSuccess;
}

extern "C" int cuCtxSetCurrent(void* context) {
  current =
      context != nullptr ? static_cast<int>(static_cast<char*>(context) - contexts.data()) : -1;
  return kSuccess;
}
// NOLINTEND(readability-identifier-naming)

}  // namespace sim
