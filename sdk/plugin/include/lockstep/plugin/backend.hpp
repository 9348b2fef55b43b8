// Builds the required table of the ABI from C++ classes. abi.h has each method's contract.
//
// Derive from Device, Stream and, for an asynchronous device, Event. The device class also has
//
//   static int count(const Host&);
//   static void describe(const Host&, int index, lks_device_info&);
//   MyDevice(const Host&, int index);
//
// and the descriptor's `backend` is then &kBackend<MyDevice>. Methods report errors by throwing.
//
// Thread safety: any thread may call a method, beside the calls that its entry in abi.h allows.
#pragma once

#include <cstdint>
#include <memory>
#include <new>

#include <lockstep/plugin/abi.h>
#include <lockstep/plugin/error.hpp>
#include <lockstep/plugin/host.hpp>

namespace lockstep::plugin {

// The base of every object that the host holds by a handle.
class Handle {
 public:
  Handle() = default;
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  virtual ~Handle() = default;
};

// The object behind one of the ABI's opaque pointers.
template <class Object, class Opaque>
Object& object(Opaque* handle) {
  return static_cast<Object&>(*reinterpret_cast<Handle*>(handle));
}

// Hands an object to the host.
template <class Opaque>
Opaque* release(std::unique_ptr<Handle> owned) {
  return reinterpret_cast<Opaque*>(owned.release());
}

// Takes an object back from the host.
template <class Opaque>
void destroy(Opaque* handle) noexcept {
  delete &object<Handle>(handle);
}

// As it stands, the event of a synchronous device.
class Event : public Handle {
 public:
  [[nodiscard]] virtual bool complete() { return true; }
};

class Stream : public Handle {
 public:
  virtual void upload(lks_buffer to, const void* from, std::uint64_t bytes) = 0;
  virtual void download(void* to, lks_buffer from, std::uint64_t bytes) = 0;
  virtual void copy(lks_buffer to, lks_buffer from, std::uint64_t bytes) = 0;
  virtual void record(Event& /*event*/) {}
  virtual void wait(Event& /*event*/) {}
};

class Device : public Handle {
 public:
  [[nodiscard]] virtual lks_memory* allocate(std::uint64_t bytes) = 0;
  virtual void free(lks_memory* memory) noexcept = 0;
  [[nodiscard]] virtual void* address(lks_memory* /*memory*/) noexcept { return nullptr; }

  // Ordinary memory, unless the device has pinned memory to offer.
  [[nodiscard]] virtual void* allocate_staging(std::uint64_t bytes) {
    return operator new(bytes, std::align_val_t{64});
  }
  virtual void free_staging(void* address) noexcept {
    operator delete(address, std::align_val_t{64});
  }

  [[nodiscard]] virtual std::unique_ptr<Stream> create_stream(int role) = 0;
  [[nodiscard]] virtual std::unique_ptr<Event> create_event() { return std::make_unique<Event>(); }
};

template <class MyDevice>
inline constexpr lks_backend kBackend = {
    .struct_size = sizeof(lks_backend),
    .device_count =
        [](const lks_host* host, int32_t* count, lks_error* error) {
          return guard(error, [&] { *count = MyDevice::count(Host(host)); });
        },
    .device_describe =
        [](const lks_host* host, int32_t index, lks_device_info* info, lks_error* error) {
          return guard(error, [&] { MyDevice::describe(Host(host), index, *info); });
        },
    .device_open =
        [](const lks_host* host, int32_t index, lks_device** device, lks_error* error) {
          return guard(error, [&] {
            *device = release<lks_device>(std::make_unique<MyDevice>(Host(host), index));
          });
        },
    .device_close = destroy<lks_device>,
    .memory_allocate =
        [](lks_device* device, uint64_t bytes, lks_memory** memory, lks_error* error) {
          return guard(error, [&] { *memory = object<Device>(device).allocate(bytes); });
        },
    .memory_free = [](lks_device* device,
                      lks_memory* memory) { object<Device>(device).free(memory); },
    .memory_address = [](lks_device* device,
                         lks_memory* memory) { return object<Device>(device).address(memory); },
    .staging_allocate =
        [](lks_device* device, uint64_t bytes, void** address, lks_error* error) {
          return guard(error, [&] { *address = object<Device>(device).allocate_staging(bytes); });
        },
    .staging_free = [](lks_device* device,
                       void* address) { object<Device>(device).free_staging(address); },
    .stream_create =
        [](lks_device* device, int32_t role, lks_stream** stream, lks_error* error) {
          return guard(error, [&] {
            *stream = release<lks_stream>(object<Device>(device).create_stream(role));
          });
        },
    .stream_destroy = destroy<lks_stream>,
    .upload =
        [](lks_stream* stream, lks_buffer to, const void* from, uint64_t bytes, lks_error* error) {
          return guard(error, [&] { object<Stream>(stream).upload(to, from, bytes); });
        },
    .download =
        [](lks_stream* stream, void* to, lks_buffer from, uint64_t bytes, lks_error* error) {
          return guard(error, [&] { object<Stream>(stream).download(to, from, bytes); });
        },
    .copy =
        [](lks_stream* stream, lks_buffer to, lks_buffer from, uint64_t bytes, lks_error* error) {
          return guard(error, [&] { object<Stream>(stream).copy(to, from, bytes); });
        },
    .event_create =
        [](lks_device* device, lks_event** event, lks_error* error) {
          return guard(error,
                       [&] { *event = release<lks_event>(object<Device>(device).create_event()); });
        },
    .event_destroy = destroy<lks_event>,
    .stream_record =
        [](lks_stream* stream, lks_event* event, lks_error* error) {
          return guard(error, [&] { object<Stream>(stream).record(object<Event>(event)); });
        },
    .stream_wait =
        [](lks_stream* stream, lks_event* event, lks_error* error) {
          return guard(error, [&] { object<Stream>(stream).wait(object<Event>(event)); });
        },
    .event_query =
        [](lks_event* event, int32_t* complete, lks_error* error) {
          return guard(error, [&] { *complete = object<Event>(event).complete() ? 1 : 0; });
        },
};

}  // namespace lockstep::plugin
