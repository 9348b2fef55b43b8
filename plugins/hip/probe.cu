// Starts the HIP runtime with code for the plugin's own GPUs, and says if it has survived that.
// Errors do not matter here: the plugin will get them too, and explain them.
#include <hip/hip_runtime.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <string>

namespace {

__global__ void nothing() {}

}  // namespace

int main(int argc, char** argv) {
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  const int index = argc > 1 ? std::stoi(argv[1]) : -1;
  int count = 0;
  if (hipGetDeviceCount(&count) == hipSuccess && index >= 0 && hipSetDevice(index) == hipSuccess) {
    hipFuncAttributes attributes{};
    static_cast<void>(hipFuncGetAttributes(&attributes, reinterpret_cast<const void*>(nothing)));
  }
  std::puts("lockstep: survived");
  std::fflush(stdout);
  _exit(0);
}
