// Runs the program of probe.cu, which lies beside the plugin.
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <system_error>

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

// All that the child writes until it ends, or nothing if it takes too long.
std::optional<std::string> read_output(int pipe) {
  using Clock = std::chrono::steady_clock;
  std::string output;
  for (const auto deadline = Clock::now() + kPatience; Clock::now() < deadline;) {
    pollfd readable{pipe, POLLIN, 0};
    if (poll(&readable, 1, 100) <= 0) continue;
    std::array<char, 256> chunk{};
    const ssize_t size = read(pipe, chunk.data(), chunk.size());
    if (size == 0) return output;
    if (size > 0) output.append(chunk.data(), size);
  }
  return std::nullopt;
}

}  // namespace

void probe(std::optional<int> index) {
  const auto cannot_run = [](int cause) {
    return plugin::Error(LKS_FAILED, "cannot run " + kProgram.string() + ": " +
                                         std::generic_category().message(cause));
  };
  std::array<int, 2> pipe{};
  if (pipe2(pipe.data(), O_CLOEXEC) != 0) throw cannot_run(errno);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, pipe[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, pipe[1], STDERR_FILENO);
  std::string program = kProgram;
  std::string device = std::to_string(index.value_or(-1));
  const std::array<char*, 3> arguments{program.data(), device.data(), nullptr};
  pid_t child = -1;
  const int failure =
      posix_spawn(&child, program.c_str(), &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  close(pipe[1]);
  // The output gives the verdict, because a program that ignores SIGCHLD gets no exit status.
  const auto output = failure == 0 ? read_output(pipe[0]) : std::nullopt;
  close(pipe[0]);
  if (failure != 0) throw cannot_run(failure);
  if (!output) kill(child, SIGKILL);
  waitpid(child, nullptr, output ? 0 : WNOHANG);  // One that hangs in the driver may never end.

  if (!output)
    throw plugin::Error(LKS_NO_DEVICE,
                        "the HIP runtime hangs while it starts. See what dmesg says of amdgpu.");
  if (output->find("lockstep: survived") != std::string::npos) return;
  throw plugin::Error(LKS_NO_DEVICE,
                      "the HIP runtime crashes while it starts, saying \"" +
                          output->substr(0, std::min<std::size_t>(output->find('\n'), 300)) +
                          "\". The usual cause: " + advice(hipErrorNoBinaryForGpu));
}

}  // namespace lockstep::gpu::vendor
