#include "scheduler/window.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "memory/internals.hpp"
#include "trace/tracer.hpp"

namespace lockstep::detail {

Node* Window::enter(const Instruction& instruction, bool asynchronous) {
  const std::scoped_lock lock(lock_);
  const auto slot = free_slot();
  if (!slot) return nullptr;
  Node& node = at(*slot);
  prepare(node, instruction);

  node.id = horizon_ + *slot;
  node.lane = instruction.lane;
  node.asynchronous = asynchronous;
  node.on_completion.open();
  node.on_issue.open();
  horizon_ += kSlots;
  cursor_ = (*slot + 1) % kSlots;
  free_.erase(*slot);
  occupants_[*slot].store(node.id, std::memory_order_release);
  ++occupied_;
  if (tracer_ != nullptr) tracer_->note_causes(node);
  link(node);
  if (free_.contains(cursor_)) at(cursor_).prefetch_for_entry();
  return &node;
}

// Does everything that can throw.
void Window::prepare(Node& node, const Instruction& instruction) {
  if (node.name != instruction.name) node.name = instruction.name;
  node.bindings.clear();
  std::size_t most_edges = 0;
  for (const Use& use : instruction.uses) {
    Allocation& allocation = *Internals::allocation(*use.buffer);
    const std::size_t offset = use.buffer->offset();
    std::byte* host = allocation.block.host;
    node.bindings.push_back({&allocation,
                             {allocation.block.memory, offset},
                             host != nullptr ? host + offset : nullptr,
                             use.buffer->size(),
                             use.access});
    std::vector<NodeId>& readers = allocation.readers;
    most_edges += 1 + (changes(use.access) ? readers.size() : 0);
    if (!changes(use.access) && readers.size() == readers.capacity()) {
      std::erase_if(readers, [this](NodeId reader) { return !may_be_pending(reader); });
      readers.reserve(2 * readers.size() + 4);
    }
  }
  node.edges.clear();
  node.edges.reserve(std::min(most_edges, kSlots));
  const InsideInstruction inside;  // A function's move constructor must not submit under the lock.
  node.task = instruction.task(node.storage.data());
}

void Window::link(Node& node) noexcept {
  // More than can ever be released, so that the count is corrected once and not for each edge.
  constexpr int kSurplus = kSlots;
  node.blockers.store(1 + kSurplus, std::memory_order_relaxed);
  for (const Binding& binding : node.bindings) {
    Allocation& allocation = *binding.allocation;
    ++allocation.submitted;
    add_edge(node, allocation.writer);
    if (changes(binding.access)) {
      for (const NodeId reader : allocation.readers) add_edge(node, reader);
      allocation.readers.clear();
      allocation.writer = node.id;
    } else if (allocation.readers.empty() || allocation.readers.back() != node.id) {
      allocation.readers.push_back(node.id);
    }
  }
  node.blockers.fetch_sub(kSurplus - static_cast<int>(node.edges.size()),
                          std::memory_order_relaxed);
}

void Window::add_edge(Node& node, NodeId predecessor) noexcept {
  const std::size_t slot = slot_of(predecessor);
  if (predecessor == node.id || !may_be_pending(predecessor) || last_successors_[slot] == node.id)
    return;
  last_successors_[slot] = node.id;
  Node& earlier = at(slot);
  EdgeList& list =
      node.asynchronous && earlier.asynchronous ? earlier.on_issue : earlier.on_completion;
  node.edges.push_back({predecessor, &node, nullptr});
  if (!list.add(node.edges.back())) node.edges.pop_back();
}

std::optional<std::size_t> Window::free_slot() {
  // A program that awaits each result stays on a few nodes, which are then in the cache.
  if (cursor_ % 64 == 0) {
    reclaim_all();
    if (occupied_ == 0) cursor_ = 0;
  }
  if (free_.contains(cursor_)) return cursor_;
  return first_slot(cursor_, [this](std::size_t word) {
    reclaim(word);
    return free_.words[word];
  });
}

void Window::reclaim(std::size_t word) {
  const std::uint64_t slots = finished_.word(word);
  if (slots == 0) return;
  for (std::uint64_t left = slots; left != 0; left &= left - 1) {
    occupants_[word * 64 + static_cast<std::size_t>(std::countr_zero(left))].store(
        0, std::memory_order_release);
    --occupied_;
  }
  finished_.erase(word, slots);  // Only now, for has_finished.
  free_.words[word] |= slots;
}

void Window::reclaim_all() {
  for (std::size_t word = 0; word < kSlotWords; ++word) reclaim(word);
}

bool Window::has_room() {
  const std::scoped_lock lock(lock_);
  return occupied_ < kSlots || finished_.any();
}

Activity Window::activity() {
  const std::scoped_lock lock(lock_);
  reclaim_all();
  const NodeId oldest =
      *std::ranges::min_element(occupants_, {}, [](NodeId id) { return id - 1; });  // 0 comes last.
  const Node& node = at(slot_of(oldest));
  return {horizon_ / kSlots - 1 - occupied_, occupied_, oldest != 0 ? node.name : "",
          oldest != 0 && node.lane == Lane::communication};
}

NodeId Window::writer_of(const Allocation& allocation) {
  const std::scoped_lock lock(lock_);
  return allocation.writer;
}

NodeId Window::horizon() {
  const std::scoped_lock lock(lock_);
  return horizon_;
}

bool Window::is_finished_below(NodeId horizon) {
  const std::scoped_lock lock(lock_);
  for (std::size_t word = 0; word < kSlotWords; ++word) {
    reclaim(word);
    for (std::uint64_t busy = ~free_.words[word]; busy != 0; busy &= busy - 1) {
      if (occupants_[word * 64 + static_cast<std::size_t>(std::countr_zero(busy))] < horizon)
        return false;
    }
  }
  return true;
}

SlotMask Window::ancestors(const Node& node) {
  const std::scoped_lock lock(lock_);
  SlotMask found;
  add_ancestors(node, found);
  return found;
}

NodeId Window::attach(Watch& watch, SlotMask* slots) {
  const std::scoped_lock lock(lock_);
  const NodeId writer = watch.bytes.allocation->writer;
  if (!may_be_pending(writer) || !at(slot_of(writer)).on_completion.add(watch)) {
    watch.look();
    return 0;
  }
  if (slots != nullptr) {
    slots->insert(slot_of(writer));
    add_ancestors(at(slot_of(writer)), *slots);
  }
  return writer;
}

NodeId Window::pending_writer(const Allocation& allocation, SlotMask& slots) {
  const std::scoped_lock lock(lock_);
  const NodeId writer = allocation.writer;
  if (has_finished(writer)) return 0;
  slots.insert(slot_of(writer));
  add_ancestors(at(slot_of(writer)), slots);
  return writer;
}

void Window::add_ancestors(const Node& node, SlotMask& found) {
  std::array<const Node*, kSlots> unvisited;  // Each slot enters it at most once.
  std::size_t count = 0;
  unvisited[count++] = &node;
  while (count > 0) {
    for (const Edge& edge : unvisited[--count]->edges) {
      const std::size_t slot = slot_of(edge.predecessor);
      if (!may_be_pending(edge.predecessor) || found.contains(slot)) continue;
      found.insert(slot);
      unvisited[count++] = &at(slot);
    }
  }
}

}  // namespace lockstep::detail
