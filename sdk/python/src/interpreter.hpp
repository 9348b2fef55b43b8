// How Lockstep's threads and the interpreter get along.
//
// No call into Lockstep holds the GIL, since any of them may wait for a worker that needs it. A
// worker takes the GIL only to call a function, and never to drop a reference. A thread that wants
// the GIL while the interpreter finalises is parked for good: Python would unwind its stack, which
// C++ frames do not survive.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <utility>

namespace lockstep::python {

namespace nb = nanobind;

// Gives up the GIL, which this thread holds.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked();

 private:
  PyThreadState* state_;
};

using Unlock = nb::call_guard<Unlocked>;

template <class Function>
auto unlocked(const Function& function) {
  const Unlocked guard;
  return function();
}

// Takes the GIL, on any thread.
class Locked {
 public:
  Locked();
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

 private:
  PyGILState_STATE state_;
};

// A reference that any thread may copy or drop, at any time.
class Reference {
 public:
  Reference() = default;
  explicit Reference(nb::object object);

  // It needs the GIL.
  [[nodiscard]] nb::handle get() const noexcept { return object_ ? object_.get() : Py_None; }
  [[nodiscard]] std::weak_ptr<PyObject> weak() const noexcept { return object_; }

 private:
  std::shared_ptr<PyObject> object_;
};

// From now on, a reference that is dropped waits for the next call of the module.
void note_interpreter_ending() noexcept;

// The rest need the GIL. This lets go of what has been dropped, and may run finalisers.
void release_dropped();

// These throw a PythonError.
nb::object call_with(nb::handle function, const nb::tuple& arguments);

template <class... Arguments>
nb::object call(nb::handle function, Arguments&&... arguments) {
  return call_with(function,
                   nb::make_tuple<nb::rv_policy::copy>(std::forward<Arguments>(arguments)...));
}

template <class... Arguments>
nb::object call_method(nb::handle object, const char* name, Arguments&&... arguments) {
  release_dropped();
  return call(nb::getattr(object, name), std::forward<Arguments>(arguments)...);
}

// Runs the handlers of the signals that have come, if this is the main thread.
void handle_signals();

}  // namespace lockstep::python
