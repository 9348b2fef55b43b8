#include "graphs.hpp"

#include <algorithm>
#include <type_traits>
#include <utility>

namespace lockstep::gpu {
namespace {

constexpr std::size_t kMostGraphs = 32;

// HIP takes new memory for each change of a node, and frees it only with the graph.
constexpr std::int64_t kMostChanges = 8192;

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, void (*)(Handle)>;

// It refers to `addresses`.
GPU(KernelNodeParams) node_of(const Launch& launch, Launch::Addresses& addresses) {
  GPU(KernelNodeParams) node{};
  node.func = const_cast<void*>(launch.kernel);
  node.gridDim = dim3(launch.blocks);
  node.blockDim = dim3(kThreads);
  node.kernelParams = addresses.data();
  return node;
}

}  // namespace

Launch::Addresses Launch::addresses() {
  Addresses all{};
  for (std::size_t i = 0; i < count; ++i) all[i] = &words[starts[i]];
  return all;
}

void Launch::run(NativeStream stream) {
  check(enqueue(blocks, stream, addresses().data()), "cannot launch a kernel");
}

// A chain, in which each kernel follows the one before.
class Graphs::Graph {
 public:
  explicit Graph(std::vector<Launch> launches)
      : launches_(std::move(launches)), nodes_(launches_.size()) {
    const char* action = "cannot build a graph";
    GPU(Graph_t) graph = nullptr;
    check(GPU(GraphCreate)(&graph, 0), action);
    graph_.reset(graph);
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      Launch::Addresses addresses = launches_[i].addresses();
      const auto node = node_of(launches_[i], addresses);
      check(GPU(GraphAddKernelNode)(&nodes_[i], graph, i > 0 ? &nodes_[i - 1] : nullptr,
                                    i > 0 ? 1 : 0, &node),
            action);
    }
    GPU(GraphExec_t) executable = nullptr;
    check(GPU(GraphInstantiateWithFlags)(&executable, graph, 0), action);
    executable_.reset(executable);
  }

  // A change leaves the launches alone that are enqueued already.
  void launch(std::vector<Launch>& launches, NativeStream stream) {
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      if (launches[i] == launches_[i]) continue;
      Launch::Addresses addresses = launches[i].addresses();
      const auto node = node_of(launches[i], addresses);
      check(GPU(GraphExecKernelNodeSetParams)(executable_.get(), nodes_[i], &node),
            "cannot change a graph");
      launches_[i] = launches[i];
      ++changes_;
    }
    check(GPU(GraphLaunch)(executable_.get(), stream), "cannot launch a graph");
  }

  [[nodiscard]] bool is_due_for_renewal() const {
    return changes_ > kMostChanges + 64 * std::ssize(nodes_);
  }

  void mark_last_launch(NativeStream stream) {
    GPU(Event_t) event = nullptr;
    check(GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "cannot create an event");
    end_.reset(event);
    check(GPU(EventRecord)(event, stream), "the device refuses an event");
  }

  [[nodiscard]] bool has_ended() const {
    const Status status = GPU(EventQuery)(end_.get());
    ignore(status);
    return status == GPU(Success);
  }

 private:
  std::vector<Launch> launches_;  // As the executable has them.
  std::vector<GPU(GraphNode_t)> nodes_;
  std::int64_t changes_ = 0;
  Owned<GPU(Graph_t)> graph_{nullptr, [](GPU(Graph_t) used) { ignore(GPU(GraphDestroy)(used)); }};
  Owned<GPU(GraphExec_t)> executable_{
      nullptr, [](GPU(GraphExec_t) used) { ignore(GPU(GraphExecDestroy)(used)); }};
  Owned<GPU(Event_t)> end_{nullptr, [](GPU(Event_t) used) { ignore(GPU(EventDestroy)(used)); }};
};

Graphs::Graphs(NativeStream stream) : stream_(stream) {}
Graphs::~Graphs() = default;

void Graphs::retire(std::unique_ptr<Graph> graph) {
  if (graph) retired_.emplace_back(std::move(graph))->mark_last_launch(stream_);
}

void Graphs::launch(std::vector<Launch>& launches) {
  if (!retired_.empty() && retired_.front()->has_ended()) retired_.pop_front();
  std::vector<const void*> kernels(launches.size());
  std::ranges::transform(launches, kernels.begin(), &Launch::kernel);
  const auto known = by_kernels_.find(kernels);
  if (known == by_kernels_.end()) {
    if (by_kernels_.size() == kMostGraphs) {
      for (auto& [sequence, graph] : std::exchange(by_kernels_, {})) retire(std::move(graph));
    }
    if (launches.size() > 1) by_kernels_.emplace(std::move(kernels), nullptr);
    for (Launch& each : launches) each.run(stream_);
    return;
  }
  std::unique_ptr<Graph>& graph = known->second;
  if (graph && graph->is_due_for_renewal()) retire(std::exchange(graph, nullptr));
  if (!graph) graph = std::make_unique<Graph>(launches);
  graph->launch(launches, stream_);
}

}  // namespace lockstep::gpu
