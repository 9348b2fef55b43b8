#include "errors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "module.hpp"

namespace lockstep::python {
namespace {

nb::handle error_class;
nb::handle stopped_class;
auto& kept_exceptions = *new std::vector<std::weak_ptr<PyObject>>;  // Guarded by the GIL.

// A traceback's frames often hold the very tensor that holds the failure, in a cycle that the
// garbage collector cannot see. So only the latest few keep theirs, and the others get it as text.
class RecentExceptions {
 public:
  void add(const Reference& kept) {
    std::erase_if(recent_, [&](const auto& each) {
      return each.expired() || each.lock().get() == kept.get().ptr();
    });
    recent_.push_back(kept.weak());
    if (recent_.size() <= kMost) return;
    const auto oldest = recent_.front().lock();
    recent_.erase(recent_.begin());
    if (!oldest || !retire) return;
    Py_XDECREF(PyObject_CallOneArg(retire.ptr(), oldest.get()));
    PyErr_Clear();
  }

  nb::object retire;

 private:
  static constexpr std::size_t kMost = 16;
  std::vector<std::weak_ptr<PyObject>> recent_;
};
RecentExceptions& recent_exceptions = *new RecentExceptions;  // Guarded by the GIL.

// By ErrorCode.
constexpr std::array kCodes{"invalid_argument", "invalid_setting", "unsupported", "out_of_memory",
                            "no_device",        "device_lost",     "timeout",     "peer_failed",
                            "aborted",          "bad_file",        "failed",      "stopped"};

// A path or a peer's message need not be UTF-8.
nb::object text_of(const std::string& bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

std::string message_of(nb::handle exception) {
  const nb::object text = nb::steal(PyObject_Str(exception.ptr()));
  const nb::object bytes =
      text ? nb::steal(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace")) : text;
  PyErr_Clear();
  if (!bytes || PyBytes_Size(bytes.ptr()) == 0) return kind_of(exception);
  return fmt::format("{}: {}", kind_of(exception), PyBytes_AsString(bytes.ptr()));
}

std::exception_ptr cause_of(const std::exception& error) {
  if (const auto* failed = dynamic_cast<const InstructionError*>(&error)) return failed->cause();
  const auto* nested = dynamic_cast<const std::nested_exception*>(&error);
  return nested != nullptr ? nested->nested_ptr() : nullptr;
}

// The exception of Python's, if any, that is at the bottom of this one.
std::optional<PythonError> origin_of(std::exception_ptr error) {
  while (error) {
    try {
      std::rethrow_exception(error);
    } catch (const PythonError& origin) {
      return origin;
    } catch (const std::exception& outer) {
      error = cause_of(outer);
    } catch (...) {
      break;
    }
  }
  return std::nullopt;
}

// Says what Lockstep was doing, which is what its own message has in front of the exception's.
void annotate(nb::handle exception, std::string_view context, std::string_view own) {
  if (context.ends_with(own)) context.remove_suffix(own.size());
  if (context.ends_with(": ")) context.remove_suffix(2);
  if (context.empty()) return;
  const nb::object note = text_of(fmt::format("lockstep: {}", context));
  if (PySequence_Contains(nb::getattr(exception, "__notes__", nb::list()).ptr(), note.ptr()) == 0)
    Py_XDECREF(PyObject_CallMethod(exception.ptr(), "add_note", "O", note.ptr()));
  PyErr_Clear();
}

void translate(const std::exception_ptr& error, void* /*unused*/) {
  try {
    std::rethrow_exception(error);
  } catch (const Error&) {
    const nb::object exception = exception_of(error);
    PyErr_Restore(Py_NewRef(exception.type().ptr()), Py_NewRef(exception.ptr()),
                  PyException_GetTraceback(exception.ptr()));
  }
}

nb::handle add_class(nb::module_& module, const char* name, PyObject* base, const char* doc) {
  const nb::handle added =
      PyErr_NewExceptionWithDoc(fmt::format("lockstep.{}", name).c_str(), doc, base, nullptr);
  module.attr(name) = added;
  return added;
}

}  // namespace

ErrorCode code_of(nb::handle exception) {
  std::string_view name;
  const nb::object code = nb::getattr(exception, "code", nb::none());
  if (!nb::isinstance(exception, error_class) || !nb::try_cast(code, name))
    return ErrorCode::failed;
  const auto* found = std::ranges::find(kCodes, name);
  return found != kCodes.end() ? static_cast<ErrorCode>(found - kCodes.begin()) : ErrorCode::failed;
}

PythonError PythonError::fetch() {
  PyObject* type = nullptr;
  PyObject* raised = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &raised, &traceback);
  PyErr_NormalizeException(&type, &raised, &traceback);
  Py_DECREF(type);
  nb::list parts;
  parts.append(nb::steal(raised));
  parts.append(traceback != nullptr ? nb::steal(traceback) : nb::none());
  const Reference kept(parts);
  if (kept_exceptions.size() == kept_exceptions.capacity())
    std::erase_if(kept_exceptions, [](const auto& each) { return each.expired(); });
  kept_exceptions.push_back(kept.weak());
  recent_exceptions.add(kept);
  return {code_of(raised), message_of(raised), kept};
}

nb::handle PythonError::object() const {
  const auto parts = nb::borrow<nb::list>(kept_.get());
  if (parts.empty()) return {};
  recent_exceptions.add(kept_);
  PyException_SetTraceback(parts[0].ptr(), parts[1].ptr());
  return parts[0].ptr();
}

void PythonError::forget_all() {
  for (const auto& each : std::exchange(kept_exceptions, {})) {
    if (const auto parts = each.lock()) nb::borrow<nb::list>(parts.get()).clear();
  }
}

nb::object exception_of(const std::exception_ptr& error) {
  const Error outer = as_error(error);
  if (const auto origin = origin_of(error); origin && origin->object()) {
    annotate(origin->object(), outer.what(), origin->what());
    return nb::borrow(origin->object());
  }
  const bool is_stop = outer.code() == ErrorCode::stopped;
  nb::object exception = (is_stop ? stopped_class : error_class)(text_of(outer.what()));
  if (is_stop) {
    exception.attr("code") = kStoppedStatus;
  } else {
    exception.attr("code") = kCodes.at(static_cast<std::size_t>(outer.code()));
    if (outer.rank() >= 0) exception.attr("rank") = outer.rank();
  }
  return exception;
}

void bind_errors(nb::module_& module) {
  error_class = add_class(module, "Error", PyExc_RuntimeError,
                          "A failure of Lockstep's. `code` is its kind, and `rank` is at fault.");
  error_class.attr("code") = "failed";
  error_class.attr("rank") = nb::none();
  stopped_class = add_class(module, "Stopped", PyExc_SystemExit,
                            "The job has saved its state and stopped on request: status 75.");
  module.def("on_retiring",
             [](nb::callable function) { recent_exceptions.retire = std::move(function); });
  nb::register_exception_translator(translate);
}

}  // namespace lockstep::python
