#include "collectives/segment.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>

#include <cerrno>
#include <filesystem>
#include <random>
#include <string>
#include <string_view>
#include <system_error>

#include <lockstep/os/blocked_signals.hpp>
#include <lockstep/plugin/host.hpp>

namespace lockstep::cpu {
namespace {

void check(bool succeeded, std::string_view action) {
  if (succeeded) return;
  const int cause = errno;
  throw plugin::Error(cause == ENOMEM ? LKS_OUT_OF_MEMORY : LKS_FAILED,
                      fmt::format("cannot {} the job's shared memory: {}", action,
                                  std::generic_category().message(cause)));
}

struct flock byte_of(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

}  // namespace

Segment::Segment(const lks_group& group, std::size_t bytes) : bytes_(bytes) {
  const int first = group.hosts[group.rank];
  if (group.rank == first) {
    create(group);
  } else {
    open(group);
  }
  const struct flock lock = byte_of(group.rank);
  check(fcntl(file_.get(), F_SETLK, &lock) == 0, "lock");

  // Its maker must keep the file open until all have it, and nobody may be taken for dead before.
  const plugin::Store store(group.store);
  for (int rank = first + 1; group.rank == first && rank < group.size; ++rank) {
    if (group.hosts[rank] == first) static_cast<void>(store.get(rank, "shm/attached"));
  }
  if (group.size > 1) store.put("shm/attached", "");
  if (group.rank != first) static_cast<void>(store.get(first, "shm/attached"));

  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  check(address != MAP_FAILED, "map");
  madvise(address, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(address);
}

Segment::~Segment() { munmap(data_, bytes_); }

void Segment::create(const lks_group& group) {
  std::random_device entropy;
  const std::string name = fmt::format("lockstep-{:08x}{:08x}", entropy(), entropy());
  file_.reset(memfd_create(name.c_str(), MFD_CLOEXEC));
  check(file_.get() >= 0, "create");
  const os::BlockedSignals blocked;  // `ulimit -f` applies to shared memory too.
  check(ftruncate(file_.get(), static_cast<off_t>(bytes_)) == 0, "size");
  if (group.size == 1) return;
  const plugin::Store store(group.store);
  store.put("shm/name", name);
  store.put("shm/path", fmt::format("/proc/{}/fd/{}", getpid(), file_.get()));
}

void Segment::open(const lks_group& group) {
  const plugin::Store store(group.store);
  const int first = group.hosts[group.rank];
  const std::string name = store.get(first, "shm/name");
  const std::string path = store.get(first, "shm/path");
  // In another process namespace, the same path would be some other process's file.
  std::error_code unreadable;
  if (std::filesystem::read_symlink(path, unreadable).string().find(name) == std::string::npos) {
    throw plugin::Error(
        LKS_FAILED,
        fmt::format("cannot reach the shared memory of rank {} at {}: {}. With "
                    "LOCKSTEP_TRANSPORT=gloo, none is needed.",
                    first, path, unreadable ? unreadable.message() : "it is another file"),
        first);
  }
  file_.reset(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  check(file_.get() >= 0, "open");
}

bool Segment::is_alive(int rank) const {
  struct flock lock = byte_of(rank);
  return fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace lockstep::cpu
