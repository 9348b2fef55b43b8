#include "fabric.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <thread>

namespace sim {
namespace {

std::string own_folder() { return "/proc/" + std::to_string(getpid()) + "/fd/"; }

}  // namespace

std::string Fabric::create() {
  const int file = memfd_create("fabric", MFD_CLOEXEC);
  if (ftruncate(file, sizeof(Fabric)) != 0) throw std::runtime_error("cannot make a fabric");
  return own_folder() + std::to_string(file);
}

void Fabric::unlink(const std::string& path) {
  if (path.starts_with(own_folder())) close(std::stoi(path.substr(own_folder().size())));
}

Fabric* Fabric::attach(const char* path) {
  const int file = open(path, O_RDWR | O_CLOEXEC);
  void* address = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return address != MAP_FAILED ? static_cast<Fabric*>(address) : nullptr;
}

std::size_t Fabric::Pipe::advance(const Transfer& transfer) {
  const std::size_t filled = written - read;
  std::atomic<std::size_t>& end = transfer.sends ? written : read;
  const std::size_t start = end % ring.size();
  const std::size_t bytes = std::min(
      {transfer.bytes, ring.size() - start, transfer.sends ? ring.size() - filled : filled});
  std::byte* place = ring.data() + start;
  std::copy_n(transfer.sends ? transfer.data : place, bytes,
              transfer.sends ? place : transfer.data);
  end += bytes;
  return bytes;
}

void Fabric::move(int rank, bool as_messages, std::vector<Transfer> transfers,
                  const std::atomic<bool>& aborted) {
  auto& pipes = pipes_.at(as_messages ? 1 : 0);
  while (!transfers.empty() && !aborted) {
    std::set<std::pair<int, bool>> busy;
    std::size_t moved = 0;
    for (Transfer& transfer : transfers) {
      Pipe& pipe =
          transfer.sends ? pipes.at(rank).at(transfer.peer) : pipes.at(transfer.peer).at(rank);
      if (!busy.emplace(transfer.peer, transfer.sends).second) continue;
      const std::size_t bytes = pipe.advance(transfer);
      transfer.data += bytes;
      transfer.bytes -= bytes;
      moved += bytes;
    }
    std::erase_if(transfers, [](const Transfer& transfer) { return transfer.bytes == 0; });
    if (moved == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

}  // namespace sim
