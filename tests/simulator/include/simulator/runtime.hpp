// The simulated runtime. The stand-in headers give these calls their CUDA or HIP names.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

struct dim3 {                                     // NOLINT(readability-identifier-naming)
  constexpr dim3(unsigned size = 1) : x(size) {}  // NOLINT(google-explicit-constructor)

  unsigned x;
};

namespace sim {

// NOLINTBEGIN(*-avoid-c-arrays,readability-identifier-naming): the runtimes' own layouts and names.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kUnloading = 4,
  kInvalidConfiguration = 9,
  kInvalidDeviceFunction = 98,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kNoCode = 209,
  kNotReady = 600,
};

enum class Flavour : std::uint8_t { cuda, hip };
enum Direction : std::uint8_t { kHostToDevice, kDeviceToHost, kDeviceToDevice };

struct Stream;
struct Event;
struct Graph;
struct Node;

struct Uuid {
  char bytes[16];
};

struct Properties {
  char name[256];
  Uuid uuid;
  std::size_t totalGlobalMem;
  int multiProcessorCount;
  int pciDomainID;
  int pciBusID;
  int pciDeviceID;
};

struct PointerAttributes {
  int type;  // 0 for ordinary memory, 1 for pinned, 2 for a device's.
  int device;
  void* devicePointer;
  void* hostPointer;
  int isManaged;
};

struct FunctionAttributes {};

struct NodeParameters {
  void* func;
  dim3 gridDim;
  dim3 blockDim;
  void** kernelParams;
};
// NOLINTEND(*-avoid-c-arrays,readability-identifier-naming)

// The latest choice before the runtime starts holds.
bool choose(Flavour chosen) noexcept;

Status get_last_error();
const char* describe(Status status);

Status get_device_count(int* count);
Status get_properties(Properties* properties, int device);
Status get_uuid(Uuid* uuid, int device);
Status get_device(int* device);
Status set_device(int device);
Status load(FunctionAttributes* attributes, const void* kernel);

Status allocate(void** address, std::size_t bytes);
Status allocate_pinned(void** address, std::size_t bytes, unsigned flags);
Status release(void* address);
Status look_up(PointerAttributes* attributes, const void* address);
Status copy(void* to, const void* from, std::size_t bytes, Direction direction, Stream* stream);
Status fill(void* to, int value, std::size_t bytes, Stream* stream);

Status get_priorities(int* lowest, int* highest);
Status create_stream(Stream** stream, unsigned flags, int priority);
Status destroy_stream(Stream* stream);
Status synchronize(Stream* stream);
Status query_stream(Stream* stream);
Status create_event(Event** event, unsigned flags);
Status destroy_event(Event* event);
Status record(Event* event, Stream* stream);
Status query(Event* event);
Status wait(Stream* stream, Event* event, unsigned flags);

// One parameter of a kernel. The addresses in it are replaced by ones that the kernel can follow.
struct Parameter {
  enum Kind : std::uint8_t { value, reads, writes };

  std::span<std::byte> bytes;
  Kind kind;
};

struct Launch {
  const void* kernel;
  unsigned blocks;
  unsigned threads;
  int lanes;
  std::function<void()> run_thread;
  std::vector<Parameter> parameters;  // They lie in run_thread.
};

Status launch(const Launch& work, Stream* stream);

// A node does not say its kernel's parameters. So it can only be of one that has been launched.
using Binder = Launch (*)(const void* kernel, dim3 blocks, dim3 threads, void* const* arguments);
void note_signature(const void* kernel, Binder bind);

// A graph is a chain. Its executable is a copy of it.
Status create_graph(Graph** graph, unsigned flags);
Status destroy_graph(Graph* graph);
Status add_node(Node** node, Graph* graph, Node* const* after, std::size_t count,
                const NodeParameters* parameters);
Status instantiate(Graph** executable, Graph* graph, unsigned long long flags);
Status change_node(Graph* executable, Node* node, const NodeParameters* parameters);
Status launch_graph(Graph* executable, Stream* stream);

}  // namespace sim
