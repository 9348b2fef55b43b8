// What plugins/gpu needs of CUDA, where that differs from HIP by more than a prefix.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/plugin/host.hpp>

#include "library.hpp"

#define GPU(name) cuda##name

struct cublasContext;

namespace lockstep::gpu::vendor {

inline constexpr const char* kApi = "cuda";
inline constexpr const char* kDescription = "NVIDIA GPUs, with NCCL";
inline constexpr const char* kNccl = "libnccl.so.2";
inline constexpr lks_option kTf32{
    sizeof(lks_option), LKS_OPTION_FLAG, "tf32", "false",
    "Let matmul round its inputs to 10 bits, for tensor cores. It implies cublas"};
inline constexpr lks_option kCublas{
    sizeof(lks_option), LKS_OPTION_FLAG, "cublas", "false",
    "Leave matmul to cuBLAS, whose bits are those of no other backend"};
inline constexpr std::array<const lks_option*, 2> kOwnOptions{&kTf32, &kCublas};
inline constexpr const char* kGraphsByDefault = "true";

using Properties = cudaDeviceProp;

// A device's primary context, which every library in the process shares.
class Context {
 public:
  explicit Context(int index);

  // Makes it current on this thread, and then restores what was. Neither step waits.
  class Scope {
   public:
    explicit Scope(const Context& context) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    void* previous_ = nullptr;
    bool switched_ = false;
  };

 private:
  void* handle_ = nullptr;
};

// The vendor's matrix product, for one stream. The device is current during all its calls.
class Blas {
 public:
  Blas(const plugin::Host& host, cudaStream_t stream);

  [[nodiscard]] static bool is_chosen(const plugin::Host& host) {
    return host.option(kCublas.name) == "true" || host.option(kTf32.name) == "true";
  }

  // As lks.matmul or lks.matmul_mixed, with no size of 0.
  void multiply(lks_type type, float* c, const void* a, const void* b, std::int64_t m,
                std::int64_t n, std::int64_t k, bool flip_a, bool flip_b) const;

 private:
  cudaStream_t stream_;
  bool allows_tf32_;
  std::unique_ptr<void, cudaError_t (*)(void*)> workspace_{nullptr, cudaFree};
  std::shared_ptr<cublasContext> handle_;
};

// CUDA reports a GPU that it has no code for as an ordinary error.
inline void probe(std::optional<int> /*index*/) {}

// Throws LKS_UNSUPPORTED if the library cannot use this runtime's streams. NCCL can use any.
inline void check_runtime_of(const Library& /*collectives*/) {}

// What the user can do about an error that keeps a device from starting, or nothing.
[[nodiscard]] std::string advice(cudaError_t error);

[[nodiscard]] std::array<std::uint8_t, 16> uuid_of(int index, const Properties& properties);
[[nodiscard]] bool is_memory_of(int index, const void* address);

[[nodiscard]] inline cudaError_t allocate_pinned(void** address, std::size_t bytes) {
  return cudaHostAlloc(address, bytes, cudaHostAllocMapped);
}
inline cudaError_t free_pinned(void* address) { return cudaFreeHost(address); }

[[nodiscard]] const lks_health* health();

}  // namespace lockstep::gpu::vendor
