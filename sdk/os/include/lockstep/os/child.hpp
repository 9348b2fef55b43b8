// Runs a program that may crash or hang, in place of the caller. It may change at any time.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <string>
#include <system_error>
#include <vector>

namespace lockstep::os {

struct ChildResult {
  std::string output;  // Standard output and error together.
  bool timed_out = false;
  int signal = 0;  // That ended it. Always 0, like the next, in a program that ignores SIGCHLD.
  int status = 0;
};

// Throws std::system_error if the program cannot be started.
inline ChildResult run_child(std::vector<std::string> command, std::chrono::seconds patience) {
  const auto cannot_run = [&](int cause) {
    return std::system_error(cause, std::generic_category(), "cannot run " + command.front());
  };
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  std::array<int, 2> pipe{};
  if (pipe2(pipe.data(), O_CLOEXEC) != 0) throw cannot_run(errno);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, pipe[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&files, pipe[1], STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawnattr_t attributes;  // The caller's blocked signals are no business of the child's.
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = -1;
  const int failure =
      posix_spawn(&child, arguments[0], &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  close(pipe[1]);

  // The end of the pipe is not awaited, since a child of the child could keep it open.
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t kMostBytes = std::size_t{4} << 20U;
  ChildResult result;
  int status = 0;
  bool has_ended = failure != 0;
  for (auto deadline = Clock::now() + patience; failure == 0;) {
    pollfd readable{pipe[0], POLLIN, 0};
    std::array<char, 4096> chunk{};
    const bool is_ready = poll(&readable, 1, has_ended ? 0 : 20) > 0;
    const ssize_t size = is_ready ? read(pipe[0], chunk.data(), chunk.size()) : 0;
    if (size > 0 && result.output.size() < kMostBytes) result.output.append(chunk.data(), size);
    if (size <= 0 && has_ended) break;
    if (size <= 0 && is_ready) usleep(500);  // It has closed its output, and is about to end.
    has_ended = has_ended || waitpid(child, &status, WNOHANG) != 0;
    if (Clock::now() < deadline) continue;
    // One that hangs in a driver may outlast even SIGKILL.
    if (has_ended || result.timed_out) break;
    kill(child, SIGKILL);
    result.timed_out = true;
    deadline += std::chrono::seconds(1);
  }
  close(pipe[0]);
  if (failure != 0) throw cannot_run(failure);
  result.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  result.status = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  return result;
}

}  // namespace lockstep::os
