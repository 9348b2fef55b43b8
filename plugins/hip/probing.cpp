// Runs the program of probe.cu, which lies beside the plugin.
#include <dlfcn.h>

#include <chrono>
#include <filesystem>

#include <lockstep/os/child.hpp>

#include "vendor.hpp"

namespace lockstep::gpu::vendor {
namespace {

constexpr std::chrono::seconds kPatience{60};

// Read while the plugin loads, since the program may change its folder later.
const std::filesystem::path kProgram = []() noexcept {
  Dl_info plugin{};
  std::error_code ignored;
  if (dladdr(&kPatience, &plugin) == 0) return std::filesystem::path();
  return std::filesystem::canonical(plugin.dli_fname, ignored).replace_extension(".probe");
}();

}  // namespace

void probe(std::optional<int> index) {
  const auto child = os::run_child({kProgram, std::to_string(index.value_or(-1))}, kPatience);
  if (child.timed_out)
    throw plugin::Error(LKS_NO_DEVICE,
                        "the HIP runtime hangs while it starts. See what dmesg says of amdgpu.");
  // The output gives the verdict, because a program that ignores SIGCHLD gets no exit status.
  if (child.output.find("lockstep: survived") != std::string::npos) return;
  throw plugin::Error(LKS_NO_DEVICE, "the HIP runtime crashes while it starts, saying \"" +
                                         child.output.substr(0, std::min<std::size_t>(
                                                                    child.output.find('\n'), 300)) +
                                         "\". The usual cause: " + advice(hipErrorNoBinaryForGpu));
}

}  // namespace lockstep::gpu::vendor
