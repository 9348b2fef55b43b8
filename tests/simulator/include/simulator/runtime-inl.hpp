// The part of the API that differs between CUDA and HIP only by its prefix, which SIM_NAME adds.
// NOLINTBEGIN(readability-identifier-naming)
using SIM_NAME(Error_t) = sim::Status;
using SIM_NAME(Stream_t) = sim::Stream*;
using SIM_NAME(Event_t) = sim::Event*;
using SIM_NAME(Graph_t) = sim::Graph*;
using SIM_NAME(GraphExec_t) = sim::Graph*;
using SIM_NAME(GraphNode_t) = sim::Node*;
using SIM_NAME(KernelNodeParams) = sim::NodeParameters;
using SIM_NAME(FuncAttributes) = sim::FunctionAttributes;

inline constexpr auto SIM_NAME(Success) = sim::kSuccess;
inline constexpr auto SIM_NAME(ErrorNoDevice) = sim::kNoDevice;
inline constexpr auto SIM_NAME(ErrorNotReady) = sim::kNotReady;
inline constexpr auto SIM_NAME(ErrorInvalidDeviceFunction) = sim::kInvalidDeviceFunction;
inline constexpr auto SIM_NAME(MemcpyHostToDevice) = sim::kHostToDevice;
inline constexpr auto SIM_NAME(MemcpyDeviceToHost) = sim::kDeviceToHost;
inline constexpr auto SIM_NAME(MemcpyDeviceToDevice) = sim::kDeviceToDevice;
inline constexpr unsigned SIM_NAME(StreamNonBlocking) = 1;
inline constexpr unsigned SIM_NAME(EventDisableTiming) = 2;

inline constexpr auto SIM_NAME(GetLastError) = sim::get_last_error;
inline constexpr auto SIM_NAME(GetErrorName) = sim::describe;
inline constexpr auto SIM_NAME(GetErrorString) = sim::describe;
inline constexpr auto SIM_NAME(GetDeviceCount) = sim::get_device_count;
inline constexpr auto SIM_NAME(GetDeviceProperties) = sim::get_properties;
inline constexpr auto SIM_NAME(GetDevice) = sim::get_device;
inline constexpr auto SIM_NAME(SetDevice) = sim::set_device;
inline constexpr auto SIM_NAME(FuncGetAttributes) = sim::load;
inline constexpr auto SIM_NAME(Malloc) = sim::allocate;
inline constexpr auto SIM_NAME(Free) = sim::release;
inline constexpr auto SIM_NAME(PointerGetAttributes) = sim::look_up;
inline constexpr auto SIM_NAME(MemcpyAsync) = sim::copy;
inline constexpr auto SIM_NAME(MemsetAsync) = sim::fill;
inline constexpr auto SIM_NAME(DeviceGetStreamPriorityRange) = sim::get_priorities;
inline constexpr auto SIM_NAME(StreamCreateWithPriority) = sim::create_stream;
inline constexpr auto SIM_NAME(StreamDestroy) = sim::destroy_stream;
inline constexpr auto SIM_NAME(StreamSynchronize) = sim::synchronize;
inline constexpr auto SIM_NAME(StreamQuery) = sim::query_stream;
inline constexpr auto SIM_NAME(StreamWaitEvent) = sim::wait;
inline constexpr auto SIM_NAME(EventCreateWithFlags) = sim::create_event;
inline constexpr auto SIM_NAME(EventDestroy) = sim::destroy_event;
inline constexpr auto SIM_NAME(EventRecord) = sim::record;
inline constexpr auto SIM_NAME(EventQuery) = sim::query;
inline constexpr auto SIM_NAME(GraphCreate) = sim::create_graph;
inline constexpr auto SIM_NAME(GraphDestroy) = sim::destroy_graph;
inline constexpr auto SIM_NAME(GraphAddKernelNode) = sim::add_node;
inline constexpr auto SIM_NAME(GraphInstantiateWithFlags) = sim::instantiate;
inline constexpr auto SIM_NAME(GraphExecKernelNodeSetParams) = sim::change_node;
inline constexpr auto SIM_NAME(GraphLaunch) = sim::launch_graph;
inline constexpr auto SIM_NAME(GraphExecDestroy) = sim::destroy_graph;
// NOLINTEND(readability-identifier-naming)
