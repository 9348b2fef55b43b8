#include "scheduler/node.hpp"

namespace lockstep::detail {
namespace {

// An empty slice of a larger allocation has no byte that could fail.
bool carries_marks(const Binding& binding) {
  return binding.access != Access::order && (binding.size > 0 || binding.allocation->size == 0);
}

}  // namespace

FailurePtr Node::failed_input() const {
  for (const Binding& binding : bindings) {
    const FailureMarks& marks = binding.allocation->marks;
    if (binding.access == Access::write || !carries_marks(binding) || marks.empty()) continue;
    if (auto found = marks.find(binding.device.offset, binding.size)) return found;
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
