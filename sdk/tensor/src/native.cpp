#include <fmt/format.h>

#include <future>
#include <memory>
#include <vector>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/native.hpp>

namespace lockstep::detail {
namespace {

const lks_native& native_of(const Runtime& runtime, std::string_view api) {
  const auto& table = tables_of(runtime).native;
  if (table && table->api == api) return *table;
  throw Error(ErrorCode::unsupported, fmt::format("this is {} code, but the Env has the {} backend",
                                                  api, runtime.settings().backend));
}

std::byte* address_in(const lks_native& native, lks_device* device, lks_buffer place) {
  return place.memory != nullptr ? static_cast<std::byte*>(native.address(device, place)) : nullptr;
}

std::shared_ptr<lks_event> make_event(const Runtime& runtime) {
  lks_event* event = nullptr;
  call("cannot create an event", backend_of(runtime).event_create, device_of(runtime), &event);
  return {event, [runtime](lks_event* used) {
            if (runtime.phase() != Phase::aborted) backend_of(runtime).event_destroy(used);
          }};
}

std::unique_ptr<lks_stream, void (*)(lks_stream*)> wrap_stream(const Runtime& runtime,
                                                               std::string_view api, void* native) {
  lks_stream* stream = nullptr;
  call("cannot use the stream", native_of(runtime, api).stream_wrap, device_of(runtime), native,
       &stream);
  return {stream, backend_of(runtime).stream_destroy};
}

std::vector<Use> uses_of(std::span<const Buffer> buffers, Access access) {
  std::vector<Use> uses;
  for (const Buffer& buffer : buffers) uses.push_back({&buffer, access});
  return uses;
}

// Records an event, and says whether it has got to that.
class Handover final : public Task {
 public:
  struct Plan {
    const lks_backend* backend;
    std::shared_ptr<lks_event> event;
    std::promise<void> recorded{};
  };

  explicit Handover(Plan plan) : plan_(std::move(plan)) {}

  Progress step(const Context& context) override {
    call("", plan_.backend->stream_record, context.stream, plan_.event.get());
    has_answered_ = true;
    plan_.recorded.set_value();
    return Progress::done;
  }

  void fail(const InstructionError& error) noexcept override {
    if (!std::exchange(has_answered_, true))
      plan_.recorded.set_exception(std::make_exception_ptr(error));
  }

 private:
  Plan plan_;
  bool has_answered_ = false;
};

}  // namespace

void submit_native(const Runtime& runtime, std::string_view api, std::string_view name,
                   std::span<const Use> uses, NativeFunction function) {
  auto launch = [&native = native_of(runtime, api), device = device_of(runtime),
                 function = std::move(function)](const Context& context) {
    std::vector<std::span<std::byte>> memory;
    memory.reserve(context.bindings.size());
    for (const Binding& binding : context.bindings)
      memory.emplace_back(address_in(native, device, binding.device), binding.size);

    // No exception may cross the plugin.
    std::exception_ptr failure;
    auto body = [&](void* stream) noexcept {
      try {
        function(stream, memory);
      } catch (...) {
        failure = std::current_exception();
      }
    };
    const auto run = [](void* self, void* stream) {
      (*static_cast<decltype(body)*>(self))(stream);
    };
    call("", native.run, context.stream, +run, &body);
    if (failure) std::rethrow_exception(failure);
  };
  submit(runtime, {name, Lane::compute, uses, task_of(launch)});
}

void* native_address(const Buffer& buffer, std::string_view api) {
  const Runtime& runtime = buffer.runtime();
  return address_in(native_of(runtime, api), device_of(runtime), place_of(buffer));
}

void hand_to_stream(std::span<const Buffer> buffers, std::string_view api, void* stream) {
  if (buffers.empty()) return;
  const Runtime& runtime = buffers.front().runtime();
  const auto foreign = wrap_stream(runtime, api, stream);
  const auto event = make_event(runtime);
  Handover::Plan plan{&backend_of(runtime), event};
  std::future<void> recorded = plan.recorded.get_future();
  submit(runtime,
         {"lend", Lane::compute, uses_of(buffers, Access::update), TaskMaker::of<Handover>(plan)});
  recorded.get();
  call("cannot make the stream wait", backend_of(runtime).stream_wait, foreign.get(), event.get());
}

void take_from_stream(std::span<const Buffer> buffers, std::string_view api, void* stream) {
  if (buffers.empty()) return;
  const Runtime& runtime = buffers.front().runtime();
  const auto foreign = wrap_stream(runtime, api, stream);
  const auto event = make_event(runtime);
  call("cannot record on the stream", backend_of(runtime).stream_record, foreign.get(),
       event.get());
  auto wait = [&backend = backend_of(runtime), event](const Context& context) {
    call("", backend.stream_wait, context.stream, event.get());
  };
  submit(runtime, {"take back", Lane::compute, uses_of(buffers, Access::order), task_of(wait)});
}

}  // namespace lockstep::detail
