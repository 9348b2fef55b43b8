#include "graph/node.hpp"

#include <lockstep/os/prefetch.hpp>

namespace lockstep::detail {
namespace {

// An empty slice of a larger allocation has no byte that could fail.
bool carries_marks(const Binding& binding) {
  return binding.access != Access::order && (binding.size > 0 || binding.allocation->size == 0);
}

FailurePtr failure_in(const Binding& binding) {
  const FailureMarks& marks = binding.allocation->marks;
  if (marks.empty() || !carries_marks(binding)) return nullptr;
  return marks.find(binding.device.offset, binding.size);
}

using os::prefetch_to_write;

}  // namespace

void Watch::look() { failure = failure_in(bytes); }

void Node::prefetch_for_entry() const noexcept {
  os::prefetch_to_write(this);
  os::prefetch_to_write(storage.data());
  for (const Binding& binding : bindings) os::prefetch_to_write(&binding.access);
  for (const Edge& edge : edges) os::prefetch_to_write(&edge);
}

void Node::prefetch_for_completion() const noexcept {
  constexpr int kMostSuccessors = 4;
  os::prefetch_to_write(this);
  for (const Binding& binding : bindings) os::prefetch_to_write(&binding.allocation->balance);
  const Edge* edge = on_completion.peek();
  for (int count = 0; edge != nullptr && count < kMostSuccessors; ++count, edge = edge->next) {
    if (edge->successor == nullptr) continue;
    os::prefetch_to_write(edge->successor);
    __builtin_prefetch(edge->successor->storage.data());
  }
}

FailurePtr Node::failed_input() const {
  for (const Binding& binding : bindings) {
    if (binding.access == Access::write) continue;
    if (auto found = failure_in(binding)) return found;
  }
  return nullptr;
}

void Node::mark_outputs() const {
  for (const Binding& binding : bindings) {
    if (!changes(binding.access) || !carries_marks(binding)) continue;
    FailureMarks& marks = binding.allocation->marks;
    if (failure || !marks.empty()) marks.set(binding.device.offset, binding.size, failure);
  }
}

void Node::destroy_task() noexcept {
  if (static_cast<void*>(task) == storage.data()) {
    task->~Task();
  } else {
    delete task;
  }
  task = nullptr;
}

}  // namespace lockstep::detail
