#include "interpreter.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>

#include "errors.hpp"

namespace lockstep::python {
namespace {

// Runs a call of Python's that may take the GIL, and so may end this thread.
template <class Function>
auto or_park(const Function& function) {
  try {
    return function();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

// A stack with no lock, which a fork therefore cannot leave locked.
struct Dropped {
  PyObject* object;
  Dropped* next;
};
std::atomic<Dropped*> dropped{nullptr};
std::atomic<bool> is_ending{false};

void drop(PyObject* object) {
  Dropped* first = dropped;
  auto* entry = new Dropped{object, first};
  while (!dropped.compare_exchange_weak(first, entry)) entry->next = first;
  if (first != nullptr || is_ending) return;
  Py_AddPendingCall(
      [](void*) {
        release_dropped();
        return 0;
      },
      nullptr);
}

}  // namespace

Unlocked::~Unlocked() {
  or_park([this] { PyEval_RestoreThread(state_); });
  release_dropped();
}

Locked::Locked() : state_(or_park(PyGILState_Ensure)) {}

Locked::~Locked() {
  or_park([this] { PyGILState_Release(state_); });
}

Reference::Reference(nb::object object) : object_(object.release().ptr(), drop) {}

void release_dropped() {
  if (dropped.load(std::memory_order_relaxed) == nullptr) return;
  const nb::error_scope pending;
  for (Dropped* next = dropped.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Dropped> entry(std::exchange(next, next->next));
    or_park([&] { Py_DECREF(entry->object); });
  }
}

void note_interpreter_ending() noexcept { is_ending = true; }

nb::object call_with(nb::handle function, const nb::tuple& arguments) {
  PyObject* result = or_park([&] { return PyObject_CallObject(function.ptr(), arguments.ptr()); });
  if (result == nullptr) throw PythonError::fetch();
  return nb::steal(result);
}

void handle_signals() {
  if (or_park(PyErr_CheckSignals) != 0) throw PythonError::fetch();
}

}  // namespace lockstep::python
