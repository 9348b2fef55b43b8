#include "run/variables.hpp"

#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <lockstep/detail/store_server.hpp>

namespace lockstep::cli {
namespace {

// The socket never listens, so PyTorch's, which also allows reuse, can have the same port. But
// Linux gives that to nobody who asks for any port.
int reserve_port(const Descriptor& socket) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  socklen_t size = sizeof(address);
  const int yes = 1;
  if (bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot reserve a port");
  }
  return ntohs(address.sin_port);
}

}  // namespace

RankVariables::RankVariables(const RunOptions& options, int ranks, int attempt,
                             const std::string& store)
    : port_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "reserve a port"),
      shared_{{detail::kStoreVariable, store},
              {detail::kPulseVariable,
               options.stall_timeout ? fmt::format("{}", options.stall_timeout->count() / 8) : ""},
              {"MASTER_ADDR", "127.0.0.1"},
              {"MASTER_PORT", std::to_string(reserve_port(port_))},
              {"GROUP_RANK", "0"},
              {"GROUP_WORLD_SIZE", "1"},
              {"ROLE_NAME", "default"},
              {"TORCHELASTIC_RUN_ID", store},
              {"TORCHELASTIC_MAX_RESTARTS", std::to_string(options.max_restarts)},
              {"TORCHELASTIC_USE_AGENT_STORE", "False"}} {
  for (const char* name : {"LOCKSTEP_WORLD_SIZE", "LOCKSTEP_LOCAL_WORLD_SIZE", "WORLD_SIZE",
                           "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"})
    shared_[name] = std::to_string(ranks);
  for (const char* name : {"LOCKSTEP_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"})
    shared_[name] = std::to_string(attempt);
  // As torchrun does, since each rank would otherwise take every core.
  if (ranks > 1 && std::getenv("OMP_NUM_THREADS") == nullptr) shared_["OMP_NUM_THREADS"] = "1";
}

std::map<std::string, std::string> RankVariables::of(int rank, const RankPlace& place) const {
  auto all = shared_;
  for (const char* name :
       {"LOCKSTEP_RANK", "LOCKSTEP_LOCAL_RANK", "RANK", "LOCAL_RANK", "ROLE_RANK"})
    all[name] = std::to_string(rank);
  if (place.device) all["LOCKSTEP_DEVICE"] = std::to_string(*place.device);
  return all;
}

}  // namespace lockstep::cli
