// Exceptions that cross between Python and C++, in both directions.
#pragma once

#include <exception>
#include <string>

#include <lockstep/error.hpp>

#include "interpreter.hpp"

namespace lockstep::python {

// A Python exception on its way through Lockstep. Any thread may keep or drop it, and back in
// Python it is the very same object.
class PythonError : public Error {
 public:
  // All three need the GIL. fetch takes the exception that this thread has raised.
  [[nodiscard]] static PythonError fetch();

  // Null after forget_all.
  [[nodiscard]] nb::handle object() const;

  // Leaves each with only its message. A traceback refers to the program's globals, which Python
  // would never finalise while a failure in the Env or on a tensor keeps them.
  static void forget_all();

 private:
  PythonError(ErrorCode code, const std::string& message, Reference kept)
      : Error(code, message), kept_(std::move(kept)) {}

  // A list of the exception and its first traceback. Its own grows whenever it is raised.
  Reference kept_;
};

// The Python exception for any of C++.
[[nodiscard]] nb::object exception_of(const std::exception_ptr& error);

// That of a lockstep.Error, and else ErrorCode::failed.
[[nodiscard]] ErrorCode code_of(nb::handle exception);

[[noreturn]] inline void refuse(const std::string& message) {
  throw Error(ErrorCode::invalid_argument, message);
}

// The name of an object's class.
[[nodiscard]] inline std::string kind_of(nb::handle object) {
  return Py_TYPE(object.ptr())->tp_name;
}

}  // namespace lockstep::python
