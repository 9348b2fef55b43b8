// Graphs of kernels. A launch takes the arguments that the nodes have at that time.
#include <deque>
#include <memory>

#include "simulator.hpp"

namespace sim {

struct Node {
  std::size_t place;
  Launch launch;
};

struct Graph {
  std::deque<Node> nodes;
  std::shared_ptr<int> launches = std::make_shared<int>();  // Each that is pending has a copy.
};

namespace {

struct Signatures {
  std::mutex mutex;
  std::map<const void*, Binder> by_kernel;
};

Signatures& signatures() {
  static auto* const kSignatures = new Signatures;
  return *kSignatures;
}

Launch bound(const void* kernel, dim3 blocks, dim3 threads, void* const* arguments) {
  const std::scoped_lock lock(signatures().mutex);
  return signatures().by_kernel.at(kernel)(kernel, blocks, threads, arguments);
}

Launch bound(const NodeParameters& node) {
  return bound(node.func, node.gridDim, node.blockDim, node.kernelParams);
}

// A launch rewrites the addresses in its arguments, so each needs a copy.
Launch copy_of(const Launch& launch) {
  std::vector<void*> arguments;
  arguments.reserve(launch.parameters.size());
  for (const Parameter& parameter : launch.parameters) arguments.push_back(parameter.bytes.data());
  return bound(launch.kernel, launch.blocks, launch.threads, arguments.data());
}

}  // namespace

void note_signature(const void* kernel, Binder bind) {
  const std::scoped_lock lock(signatures().mutex);
  signatures().by_kernel[kernel] = bind;
}

Status create_graph(Graph** graph, unsigned /*flags*/) {
  return call([&] {
    *graph = new Graph;
    return kSuccess;
  });
}

Status destroy_graph(Graph* graph) {
  return call([&] {
    if (graph->launches.use_count() > 1) breach("a graph was destroyed while it was running");
    delete graph;
    return kSuccess;
  });
}

Status add_node(Node** node, Graph* graph, Node* const* after, std::size_t count,
                const NodeParameters* parameters) {
  return call([&] {
    if (graph->nodes.empty() ? count != 0 : count != 1 || *after != &graph->nodes.back())
      breach("a graph's kernel does not follow the one before it");
    *node = &graph->nodes.emplace_back(graph->nodes.size(), bound(*parameters));
    return kSuccess;
  });
}

Status instantiate(Graph** executable, Graph* graph, unsigned long long /*flags*/) {
  return call([&] {
    *executable = new Graph{graph->nodes};
    count("graphs");
    return kSuccess;
  });
}

Status change_node(Graph* executable, Node* node, const NodeParameters* parameters) {
  return call([&] {
    if (get("stale_graphs") == 0) executable->nodes.at(node->place).launch = bound(*parameters);
    return kSuccess;
  });
}

Status launch_graph(Graph* executable, Stream* stream) {
  return call([&] {
    for (const Node& node : executable->nodes) {
      if (const Status status = enqueue_kernel(copy_of(node.launch), stream); status != kSuccess)
        return status;
    }
    enqueue(stream, {}, [pending = executable->launches] {});
    count("graph_launches");
    return kSuccess;
  });
}

}  // namespace sim
