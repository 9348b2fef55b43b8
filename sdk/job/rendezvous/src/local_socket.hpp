// Sockets within one host. Their names are no files, so they end with their process.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <string>

namespace lockstep::detail {

// A new socket that `step` has succeeded on, or -1 with errno set.
template <class Step>
int local_socket(const std::string& name, const Step& step) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  const int descriptor = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (descriptor < 0 ||
      step(descriptor, reinterpret_cast<sockaddr*>(&address),
           static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0)
    return descriptor;
  const int cause = errno;
  close(descriptor);
  errno = cause;
  return -1;
}

inline int listen_locally(const std::string& name) {
  return local_socket(name, [](int descriptor, const sockaddr* address, socklen_t size) {
    return bind(descriptor, address, size) == 0 ? listen(descriptor, SOMAXCONN) : -1;
  });
}

inline int connect_locally(const std::string& name) { return local_socket(name, connect); }

// The process at the other end, or -1 if it is another user's.
inline pid_t own_process_at(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid()
             ? peer.pid
             : -1;
}

}  // namespace lockstep::detail
