// A pending instruction, and the edges between such.
//
// Protocol. `blockers` counts a node's unfinished predecessors, plus one while it is being
// submitted; whoever takes it to zero owns the node. An edge lives in its successor and hangs on a
// list of its predecessor. The predecessor closes that list with one exchange, so an edge is either
// added in time and released, or refused because there is nothing to wait for any more.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <string>
#include <vector>

#include <lockstep/detail/task.hpp>

#include "errors/failure.hpp"
#include "errors/inside_instruction.hpp"
#include "graph/slot_set.hpp"
#include "memory/allocation.hpp"

namespace lockstep::detail {

using Clock = std::chrono::steady_clock;

struct Node;

struct Edge {
  NodeId predecessor;
  Node* successor;  // Null in a Watch.
  Edge* next;
};

// The edge of a thread that only waits for some bytes. Their writer leaves their failure here
// before it releases any successor, which might overwrite them.
struct Watch : Edge {
  const Binding bytes;
  FailurePtr failure{};

  void look();
};

class EdgeList {
 public:
  void open() noexcept { head_.store(nullptr, std::memory_order_relaxed); }

  // False if the list is closed.
  [[nodiscard]] bool add(Edge& edge) noexcept {
    edge.next = head_.load(std::memory_order_acquire);
    while (edge.next != &closed) {
      if (head_.compare_exchange_weak(edge.next, &edge, std::memory_order_acq_rel,
                                      std::memory_order_acquire))
        return true;
    }
    return false;
  }

  // The edges so far. Only for the thread that will close the list.
  [[nodiscard]] const Edge* peek() const noexcept { return head_.load(std::memory_order_acquire); }

  // Returns the edges, latest first. The caller must read an edge before releasing its successor.
  [[nodiscard]] Edge* close() noexcept {
    Edge* edges = head_.exchange(&closed, std::memory_order_acq_rel);
    return edges == &closed ? nullptr : edges;
  }

 private:
  static inline Edge closed{};

  std::atomic<Edge*> head_{nullptr};
};

constexpr std::size_t slot_of(NodeId id) { return id % kSlots; }

// Nodes are reused, and their vectors keep their capacity, so an instruction allocates nothing.
struct alignas(64) Node {
  EdgeList on_completion;
  EdgeList on_issue;  // From an asynchronous node to its asynchronous successors.
  std::atomic<int> blockers{0};
  Lane lane = Lane::host;
  bool asynchronous = false;
  NodeId id = 0;
  Task* task = nullptr;
  std::vector<Binding> bindings;
  FailurePtr failure;  // Its own, or the one that it was skipped for.
  alignas(kInlineTaskAlignment) std::array<std::byte, kInlineTaskBytes> storage;
  std::vector<Edge> edges;
  std::string name;

  // A failure in what the node reads, or null. Its writers must have completed.
  [[nodiscard]] FailurePtr failed_input() const;

  // Marks what the node writes with its failure, or clears what it has overwritten.
  void mark_outputs() const;

  void destroy_task() noexcept;

  // Nodes pass between cores. These fetch, ahead of time, what a submitter will write, and what a
  // thread needs to complete the node and to run the next.
  void prefetch_for_entry() const noexcept;
  void prefetch_for_completion() const noexcept;
};

[[nodiscard]] inline bool changes(Access access) { return access != Access::read; }

}  // namespace lockstep::detail
