// What another library on the simulated GPU does for DLPack. test_gpu_exchange.py calls it.
#include <cuda_runtime_api.h>

#include <cstdlib>

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) std::abort();
}

}  // namespace

extern "C" {

cudaStream_t open_stream() {
  cudaStream_t stream = nullptr;
  check(cudaSetDevice(0));
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  return stream;
}

void fill(void* address, int value, std::size_t bytes, cudaStream_t stream) {
  check(cudaMemsetAsync(address, value, bytes, stream));
}

void order(cudaStream_t first, cudaStream_t second) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  check(cudaEventRecord(event, first));
  check(cudaStreamWaitEvent(second, event, 0));
  check(cudaEventDestroy(event));
}
}
