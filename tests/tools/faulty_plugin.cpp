// The plugin at FAULTY_BASE, with the one fault that FAULT names.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/operations.h>

namespace {

// The base's own tables, and those that the host gets.
lks_backend base;
lks_collectives base_collectives;
lks_plugin plugin;
lks_backend backend;
lks_collectives collectives;
std::vector<lks_operation> entries;
const void* arithmetic = nullptr;  // Only for a fault against it.

float* floats(lks_buffer buffer) {  // On the cpu plugin.
  return reinterpret_cast<float*>(reinterpret_cast<char*>(buffer.memory) + buffer.offset);
}

lks_operation& entry(std::string_view name) {
  return *std::ranges::find(entries, name, &lks_operation::name);
}

// Lets `After` change what an f32 operation has given.
template <auto After>
void follow(std::string_view name) {
  static const auto kRun = entry(name).run;
  entry(name).run = [](lks_stream* stream, const lks_call* call, lks_error* error) {
    const lks_status status = kRun(stream, call, error);
    if (call->type == LKS_F32 && call->arguments[0].buffer.memory != nullptr)
      After(call->arguments);
    return status;
  };
}

std::byte* deferred_bytes(lks_buffer buffer) {
  return reinterpret_cast<std::vector<std::byte>*>(buffer.memory)->data() + buffer.offset;
}

void nudge(float& value) { reinterpret_cast<std::uint32_t&>(value) ^= 1U; }

void declare_arithmetic() {
  static constexpr lks_arithmetic kTable{sizeof(lks_arithmetic), [](lks_device*) { return 1U; }};
  arithmetic = &kTable;
}

// Lets `Around` make the base's call of an f32 operation, on arguments that it may change.
template <auto Around>
void surround(std::string_view name, std::size_t count) {
  static const auto kRun = entry(name).run;
  static const std::size_t kCount = count;
  entry(name).run = [](lks_stream* stream, const lks_call* call, lks_error* error) {
    if (call->type != LKS_F32 || call->arguments[0].buffer.memory == nullptr)
      return kRun(stream, call, error);
    std::vector arguments(call->arguments, call->arguments + kCount);
    lks_call changed = *call;
    changed.arguments = arguments.data();
    lks_status status = LKS_OK;
    Around(arguments.data(), [&] { status = kRun(stream, &changed, error); });
    return status;
  };
}

lks_buffer buffer_at(float* values) { return {reinterpret_cast<lks_memory*>(values), 0}; }

// Adds from the last term to the first, within the tolerance.
void sum_backwards(const lks_argument* given) {
  const int64_t length = given[3].integer;
  const int64_t inner = given[4].integer;
  for (int64_t i = 0; i < given[2].integer * inner; ++i) {
    float total = 0;
    for (int64_t j = length; j-- > 0;)
      total += floats(given[1].buffer)[(i / inner * length + j) * inner + i % inner];
    floats(given[0].buffer)[i] = total;
  }
}

const std::map<std::string, void (*)()> kFaults{
    {"shared_workspace",
     [] {
       surround<[](lks_argument* given, const auto& run) {
         static std::vector<float> workspace(1 << 22);
         float* result = floats(std::exchange(given[0].buffer, buffer_at(workspace.data())));
         run();
         std::this_thread::sleep_for(std::chrono::milliseconds(5));
         std::copy_n(workspace.data(), given[3].integer * given[4].integer, result);
       }>("lks.matmul", 8);
     }},
    {"order_by_process",
     [] {
       follow<[](const lks_argument* given) {
         // As random as a choice by timing, but the test must repeat.
         static const bool kIsBackwards = std::filesystem::remove(std::getenv("FAULTY_MARK")) ||
                                          !std::ofstream(std::getenv("FAULTY_MARK"));
         if (kIsBackwards) sum_backwards(given);
       }>("lks.sum");
     }},
    {"order_by_alignment",
     [] {
       follow<[](const lks_argument* given) {
         if (given[1].buffer.offset % 16 != 0) sum_backwards(given);
       }>("lks.sum");
     }},
    {"other_order_than_declared",
     [] {
       declare_arithmetic();
       follow<[](const lks_argument* given) {
         if (3 < given[3].integer) sum_backwards(given);
       }>("lks.sum");
     }},
    {"other_nan_than_declared",
     [] {
       declare_arithmetic();
       follow<[](const lks_argument* given) {
         for (float& value : std::span(floats(given[0].buffer), given[3].integer))
           value = std::isnan(value) ? -value : value;
       }>("lks.add");
     }},
    {"terms_lost_past_2048",
     [] {
       surround<[](lks_argument* given, const auto& run) {
         if (given[6].integer == 1 && given[7].integer == 0)
           given[5].integer = std::min<int64_t>(given[5].integer, 2048);
         run();
       }>("lks.matmul", 8);
     }},
    {"elements_lost_past_a_million",
     [] {
       surround<[](lks_argument* given, const auto& run) {
         given[2].integer = std::min<int64_t>(given[2].integer, 1 << 20);
         run();
       }>("lks.relu", 3);
     }},
    {"tf32_on_large_shapes",
     [] {
       surround<[](lks_argument* given, const auto& run) {
         const int64_t m = given[3].integer;
         const int64_t k = given[5].integer;
         std::vector<float> rounded(floats(given[1].buffer), floats(given[1].buffer) + m * k);
         for (float& value : rounded)
           value =
               std::bit_cast<float>((std::bit_cast<std::uint32_t>(value) + 0x1000) & 0xFFFFE000);
         if (m % 256 == 0 && k % 256 == 0 && k != 0) given[1].buffer = buffer_at(rounded.data());
         run();
       }>("lks.matmul", 8);
     }},
    {"no_adamw",
     [] {
       std::erase_if(entries, [](const lks_operation& each) {
         return each.name == std::string_view("lks.adamw");
       });
     }},
    {"short_collectives_table",
     [] {
       collectives.struct_size = offsetof(lks_collectives, communicator_check);
       collectives.communicator_check = [](lks_communicator*, lks_error*) -> lks_status {
         std::abort();
       };
     }},
    {"wrong_name", [] { plugin.name = "other"; }},
    {"no_request_test", [] { collectives.request_test = nullptr; }},
    {"crash_on_open",
     [] { backend.device_open = [](auto...) -> lks_status { return raise(SIGSEGV); }; }},
    {"exit_on_open", [] { backend.device_open = [](auto...) -> lks_status { std::exit(0); }; }},
    {"crash_at_exit", [] { std::atexit(std::abort); }},
    {"misaligned",
     [] {
       backend.memory_address = [](lks_device*, lks_memory* memory) -> void* {
         return reinterpret_cast<char*>(memory) + 8;
       };
     }},
    {"early_event",
     [] {
       backend.event_query = [](lks_event*, int32_t* complete, lks_error*) -> lks_status {
         *complete = 1;
         return LKS_OK;
       };
       backend.stream_record = [](auto...) -> lks_status { return LKS_OK; };
     }},
    {"stuck_event",
     [] {
       backend.event_query = [](lks_event*, int32_t* complete, lks_error*) -> lks_status {
         *complete = 0;
         return LKS_OK;
       };
     }},
    {"hang",
     [] {
       backend.stream_record = [](auto...) -> lks_status {
         while (true) pause();
       };
     }},
    {"short_copy",
     [] {
       backend.copy = [](lks_stream* stream, lks_buffer to, lks_buffer from, uint64_t bytes,
                         lks_error* error) {
         return base.copy(stream, to, from, bytes > 4096 ? bytes / 4 * 4 : bytes, error);
       };
     }},
    {"lost_offset",
     [] {
       backend.upload = [](lks_stream* stream, lks_buffer to, const void* from, uint64_t bytes,
                           lks_error* error) {
         return base.upload(stream, {to.memory, 0}, from, bytes, error);
       };
     }},
    {"silent_error",
     [] {
       backend.memory_allocate = [](lks_device* device, uint64_t bytes, lks_memory** memory,
                                    lks_error* error) {
         const lks_status status = base.memory_allocate(device, bytes, memory, error);
         error->message[0] = '\0';
         return status;
       };
     }},
    {"overtaking",  // On `deferred`: an upload is done at once, ahead of what the stream holds.
     [] {
       backend.upload = [](lks_stream*, lks_buffer to, const void* from, uint64_t bytes,
                           lks_error*) -> lks_status {
         std::memcpy(deferred_bytes(to), from, bytes);
         return LKS_OK;
       };
     }},
    {"dropped_wait", [] { backend.stream_wait = [](auto...) -> lks_status { return LKS_OK; }; }},
    {"wait_on_one_stream_only",
     [] {
       static std::set<lks_stream*> computing;
       backend.stream_create = [](lks_device* device, int32_t role, lks_stream** stream,
                                  lks_error* error) {
         const lks_status status = base.stream_create(device, role, stream, error);
         if (role == LKS_STREAM_COMPUTE) computing.insert(*stream);
         return status;
       };
       backend.stream_wait = [](lks_stream* stream, lks_event* event,
                                lks_error* error) -> lks_status {
         return computing.contains(stream) ? LKS_OK : base.stream_wait(stream, event, error);
       };
     }},
    {"wait_for_a_later_recording", [] { setenv("DEFERRED_WAITS_LATE", "1", 1); }},
    {"operation_off_its_stream",
     [] {
       const auto fill = [](lks_stream*, const lks_call* call, lks_error*) -> lks_status {
         const lks_argument* given = call->arguments;
         for (int64_t i = 0; i < given[1].integer; ++i)
           std::memcpy(deferred_bytes(given[0].buffer) + 4 * i, &given[2].integer, 4);
         return LKS_OK;
       };
       entries.push_back({sizeof(lks_operation), LKS_OP_FILL, LKS_BIT(LKS_F32), fill, nullptr});
     }},
    {"own_operation_unrepeatable",
     [] {
       const auto count = [](lks_stream*, const lks_call* call, lks_error*) -> lks_status {
         static float calls = 0;
         *floats(call->arguments[0].buffer) = ++calls;
         return LKS_OK;
       };
       entries.push_back(
           {sizeof(lks_operation), "faulty.count", "write y", LKS_BIT(LKS_F32), count, nullptr});
     }},
    {"shared_bounce_buffer",
     [] {
       backend.upload = [](lks_stream* stream, lks_buffer to, const void* from, uint64_t bytes,
                           lks_error* error) {
         static std::vector<char> bounce(32 << 20);
         std::memcpy(bounce.data(), from, bytes);
         std::this_thread::sleep_for(std::chrono::microseconds(50));
         return base.upload(stream, to, bounce.data(), bytes, error);
       };
     }},
    {"wrong_signature", [] { entry("lks.add").signature = "update y, read a, read b, int count"; }},
    {"wrong_result", [] { entry("lks.add").data = entry("lks.subtract").data; }},
    {"last_bit",
     [] {
       follow<[](const lks_argument* given) {
         if (given[3].integer == 1000) nudge(floats(given[0].buffer)[999]);
       }>("lks.divide");
     }},
    {"overrun",
     [] {
       follow<[](const lks_argument* given) { floats(given[0].buffer)[given[2].integer] = 0; }>(
           "lks.relu");
     }},
    {"unrepeatable",
     [] {
       follow<[](const lks_argument* given) {
         static std::atomic<int> calls;
         if (given[5].integer == 1100 && calls++ % 2 == 1) nudge(*floats(given[0].buffer));
       }>("lks.matmul");
     }},
    {"unchecked_index",
     [] {
       static const auto kRun = entry("lks.gather_rows").run;
       entry("lks.gather_rows").run = [](lks_stream* stream, const lks_call* call,
                                         lks_error* error) -> lks_status {
         kRun(stream, call, error);
         return LKS_OK;
       };
     }},
    {"wrong_reduction",
     [] {
       collectives.request_start = [](lks_communicator* communicator, lks_stream* stream,
                                      const lks_collective* call, lks_request** request,
                                      lks_error* error) {
         lks_collective changed = *call;
         if (changed.reduction == LKS_MIN) changed.reduction = LKS_MAX;
         return base_collectives.request_start(communicator, stream, &changed, request, error);
       };
     }},
    {"no_timeout",
     [] {
       collectives.communicator_create = [](lks_device* device, const lks_group* group,
                                            lks_communicator** made, lks_error* error) {
         lks_group patient = *group;
         patient.timeout_seconds = 1e6;
         return base_collectives.communicator_create(device, &patient, made, error);
       };
     }},
};

const void* extension(const char* name) {
  static std::vector<const lks_operation*> list;
  static const lks_operations kOperations = [] {
    for (const lks_operation& next : entries) list.push_back(&next);
    list.push_back(nullptr);
    return lks_operations{sizeof(lks_operations), list.data()};
  }();
  if (std::string_view(name) == LKS_EXTENSION_OPERATIONS) return &kOperations;
  if (std::string_view(name) == LKS_EXTENSION_ARITHMETIC) return arithmetic;
  return std::string_view(name) == LKS_EXTENSION_COLLECTIVES && collectives.struct_size > 0
             ? &collectives
             : nullptr;
}

bool wrap_base() {
  const char* path = std::getenv("FAULTY_BASE");
  const char* fault = std::getenv("FAULT");
  if (path == nullptr || fault == nullptr) return false;
  plugin = *reinterpret_cast<decltype(&lks_plugin_entry)>(
      dlsym(dlopen(path, RTLD_NOW), LKS_PLUGIN_ENTRY))();
  backend = base = *plugin.backend;
  if (const void* table = plugin.extension(LKS_EXTENSION_COLLECTIVES))
    collectives = base_collectives = *static_cast<const lks_collectives*>(table);
  for (const auto* next =
           static_cast<const lks_operations*>(plugin.extension(LKS_EXTENSION_OPERATIONS))->list;
       *next != nullptr; ++next) {
    if (std::string_view((*next)->name).starts_with("lks.")) entries.push_back(**next);
  }
  plugin.name = "faulty";
  plugin.backend = &backend;
  plugin.extension = extension;
  kFaults.at(fault)();
  return true;
}

}  // namespace

const lks_plugin* lks_plugin_entry() {
  static const bool kIsWrapped = wrap_base();
  return kIsWrapped ? &plugin : nullptr;
}
