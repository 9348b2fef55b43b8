// What plugins/gpu needs of HIP, where that differs from CUDA by more than a prefix.
// plugins/cuda/vendor.hpp says what each part is for.
#pragma once

#include <hip/hip_runtime_api.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include <lockstep/plugin/host.hpp>

#include "library.hpp"

#define GPU(name) hip##name

namespace lockstep::gpu::vendor {

inline constexpr const char* kApi = "hip";
inline constexpr const char* kDescription = "AMD GPUs, with RCCL";
inline constexpr const char* kNccl = "librccl.so.1";
inline constexpr std::array<const lks_option*, 2> kOwnOptions{};

// Several releases of ROCm are reported to launch a changed graph with its old arguments.
inline constexpr const char* kGraphsByDefault = "false";

using Properties = hipDeviceProp_t;

// Choosing a device opens nothing in HIP, so the runtime's own calls can restore one.
class Context {
 public:
  explicit Context(int index) : index_(index) {}

  class Scope {
   public:
    explicit Scope(const Context& context) noexcept {
      switched_ = hipGetDevice(&previous_) == hipSuccess && previous_ != context.index_;
      if (switched_) static_cast<void>(hipSetDevice(context.index_));
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (switched_) static_cast<void>(hipSetDevice(previous_));
    }

   private:
    int previous_ = 0;
    bool switched_ = false;
  };

 private:
  int index_;
};

// No option chooses a library of AMD's.
struct Blas {
  Blas(const plugin::Host& /*host*/, hipStream_t /*stream*/) {}

  [[nodiscard]] static bool is_chosen(const plugin::Host& /*host*/) { return false; }

  template <class... Arguments>
  void multiply(const Arguments&... /*arguments*/) const {}
};

// Older runtimes abort on a GPU that they have no code for. This tries them in a child process:
// their start and, given an index, loading a kernel on that device. Throws if the child dies.
void probe(std::optional<int> index);

void check_runtime_of(const Library& collectives);

[[nodiscard]] std::string advice(hipError_t error);
[[nodiscard]] std::array<std::uint8_t, 16> uuid_of(int index, const Properties& properties);
[[nodiscard]] bool is_memory_of(int index, const void* address);

[[nodiscard]] inline hipError_t allocate_pinned(void** address, std::size_t bytes) {
  return hipHostMalloc(address, bytes, hipHostMallocMapped | hipHostMallocCoherent);
}
inline hipError_t free_pinned(void* address) { return hipHostFree(address); }

[[nodiscard]] inline const lks_health* health() { return nullptr; }

}  // namespace lockstep::gpu::vendor
