// What plugins/gpu needs of CUDA, where that differs from HIP by more than a prefix.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <lockstep/plugin/host.hpp>

#define GPU(name) cuda##name

struct cublasContext;

namespace lockstep::gpu::vendor {

inline constexpr const char* kApi = "cuda";
inline constexpr const char* kDescription = "NVIDIA GPUs, with cuBLAS and NCCL";
inline constexpr const char* kNccl = "libnccl.so.2";
inline constexpr lks_option kTf32{sizeof(lks_option), LKS_OPTION_FLAG, "tf32", "false",
                                  "Let matmul round its inputs to 10 bits, for tensor cores"};
inline constexpr const lks_option* kOwnOption = &kTf32;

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

// What matmul keeps for one stream. The device is current during all its calls.
class Blas {
 public:
  Blas(const plugin::Host& host, cudaStream_t stream);

  [[nodiscard]] cublasContext* handle() const { return handle_.get(); }
  [[nodiscard]] bool allows_tf32() const { return allows_tf32_; }

 private:
  bool allows_tf32_;
  std::unique_ptr<void, cudaError_t (*)(void*)> workspace_{nullptr, cudaFree};
  std::shared_ptr<cublasContext> handle_;
};

// CUDA reports a GPU that it has no code for as an ordinary error.
inline void probe(std::optional<int> /*index*/) {}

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
