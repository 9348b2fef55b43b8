// A library that is resolved at run time, so that the plugin loads without it.
#pragma once

#include <dlfcn.h>

#include <string>

#include <lockstep/plugin/error.hpp>

namespace lockstep::gpu {

// Throws LKS_UNSUPPORTED for what is missing. It is never unloaded: it may have started threads.
class Library {
 public:
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor): the target names the type.
      return reinterpret_cast<Function*>(address);
    }
  };

  explicit Library(const std::string& name)
      : handle_(found(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL))) {}

  [[nodiscard]] Symbol operator[](const char* name) const { return {found(dlsym(handle_, name))}; }

 private:
  static void* found(void* result) {
    if (result != nullptr) return result;
    const char* cause = dlerror();
    throw plugin::Error(LKS_UNSUPPORTED, cause != nullptr ? cause : "a library cannot be loaded");
  }

  void* handle_;
};

}  // namespace lockstep::gpu
