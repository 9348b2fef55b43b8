// The bounded set of pending instructions, and how their dependencies are derived.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>

#include <lockstep/detail/backend.hpp>
#include <lockstep/detail/task.hpp>
#include <lockstep/os/backoff.hpp>

#include "graph/node.hpp"
#include "graph/slot_set.hpp"

namespace lockstep::detail {

class Tracer;

// Thread-safe. Slots are handed out round a ring that skips the busy ones, so one slow instruction
// costs one slot and holds up nobody.
class Window {
 public:
  explicit Window(Tracer* tracer) : tracer_(tracer) {}

  // Null unless there is a trace.
  [[nodiscard]] Tracer* tracer() const noexcept { return tracer_; }

  // Enters the instruction after all that it depends on. Null if the window is full. Else the
  // caller holds one of the node's blockers. If this throws, nothing has changed.
  [[nodiscard]] Node* enter(const Instruction& instruction, bool asynchronous);

  // Frees the slot of a node that has completed. Takes no lock.
  void leave(const Node& node) noexcept { finished_.insert(slot_of(node.id)); }

  [[nodiscard]] Node& at(std::size_t slot) noexcept { return (*nodes_)[slot]; }
  [[nodiscard]] bool has_room();

  // The number above all that have been entered.
  [[nodiscard]] NodeId horizon();
  [[nodiscard]] bool is_finished_below(NodeId horizon);

  [[nodiscard]] Activity activity();

  // The latest instruction that changes the allocation, or 0.
  [[nodiscard]] NodeId writer_of(const Allocation& allocation);

  // The same if it is still pending, and else 0. `slots` gets it and its ancestors.
  [[nodiscard]] NodeId pending_writer(const Allocation& allocation, SlotMask& slots);

  // The slots of all that a pending node waits for, however indirectly.
  [[nodiscard]] SlotMask ancestors(const Node& node);

  // Hangs the watch on the latest instruction that changes its bytes, and returns that. The watch
  // must last until has_finished. Unless `slots` is null, it gets the writer and its ancestors.
  // With nothing to wait for, this fills the watch in and returns 0.
  [[nodiscard]] NodeId attach(Watch& watch, SlotMask* slots);

  // Takes no lock: a slot leaves finished_ only after it has lost its occupant.
  [[nodiscard]] bool has_finished(NodeId id) const {
    return finished_.contains(slot_of(id)) || !may_be_pending(id);
  }

 private:
  [[nodiscard]] bool may_be_pending(NodeId id) const {
    return id != 0 && occupants_[slot_of(id)].load(std::memory_order_acquire) == id;
  }

  // These need the lock.
  void add_ancestors(const Node& node, SlotMask& found);
  [[nodiscard]] std::optional<std::size_t> free_slot();
  void reclaim(std::size_t word);
  void reclaim_all();
  void prepare(Node& node, const Instruction& instruction);
  void link(Node& node) noexcept;
  void add_edge(Node& node, NodeId predecessor) noexcept;

  Tracer* const tracer_;
  const std::unique_ptr<std::array<Node, kSlots>> nodes_{new std::array<Node, kSlots>};
  SlotSet finished_;  // Completed, and not yet reclaimed.

  alignas(64) os::SpinLock lock_;  // Guards the rest, and the submitters' side of each allocation.
  SlotMask free_ = kAllSlots;
  std::size_t cursor_ = 0;
  NodeId horizon_ = kSlots;
  std::size_t occupied_ = 0;
  std::array<std::atomic<NodeId>, kSlots> occupants_{};  // 0 where the slot is free.
  std::array<NodeId, kSlots> last_successors_{};         // So that no edge is added twice.
};

}  // namespace lockstep::detail
