#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <lockstep/os/endpoint.hpp>
#include <lockstep/os/launcher.hpp>
#include <lockstep/os/text.hpp>
#include <lockstep/rendezvous/launchers.hpp>

namespace lockstep::detail {
namespace {

// Below the ports that Linux hands out, and below torchrun's usual ones.
constexpr int kFirstPort = 20000;
constexpr int kPorts = 9000;

std::string values_of(std::initializer_list<const char*> names) {
  std::string values;
  for (const char* name : names) values += fmt::format("{}={}\n", name, os::variable(name));
  return values;
}

unsigned long number_in(const char* name) {
  return std::strtoul(os::variable(name).c_str(), nullptr, 10);
}

// MPICH names its jobs nowhere, but one proxy has started all the ranks of a host.
std::string mpich_proxy() {
  ucred proxy{};
  socklen_t size = sizeof(proxy);
  if (!os::variable("PMI_FD").empty())
    getsockopt(static_cast<int>(number_in("PMI_FD")), SOL_SOCKET, SO_PEERCRED, &proxy, &size);
  return std::to_string(proxy.pid != 0 ? proxy.pid : getppid());
}

// Of a list such as gpu[007-009,12]-ib,cpu1.
std::string first_node(const std::string& list) {
  std::string name;
  bool is_skipping = false;
  bool is_inside = false;
  for (const char letter : list) {
    if (letter == '[' || letter == ']') {
      is_inside = letter == '[';
      is_skipping = false;
    } else if (is_inside && (letter == ',' || letter == '-')) {
      is_skipping = true;
    } else if (letter == ',') {
      break;
    } else if (!is_skipping) {
      name += letter;
    }
  }
  return name;
}

}  // namespace

std::string job_identity(os::Launcher launcher, bool spans_hosts) {
  // Not its count of restarts, which can differ between hosts. An earlier attempt's store turns
  // later ranks away.
  if (launcher == os::Launcher::torchrun)
    return values_of({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"});
  if (launcher == os::Launcher::open_mpi)
    return values_of(
        {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"});
  if (launcher == os::Launcher::mpich)
    return values_of({"PMI_SIZE"}) + (spans_hosts ? "" : mpich_proxy());
  return values_of({"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"});
}

std::optional<os::Endpoint> default_address(os::Launcher launcher) {
  if (launcher == os::Launcher::torchrun) {
    // Never MASTER_PORT itself, since kFirstPort is no multiple of kPorts.
    return os::Endpoint{os::variable("MASTER_ADDR"),
                        static_cast<int>(kFirstPort + number_in("MASTER_PORT") % kPorts)};
  }
  const std::string node = first_node(os::variable("SLURM_STEP_NODELIST"));
  if (launcher != os::Launcher::slurm || node.empty()) return std::nullopt;
  // Jobs and steps that run at one time have close numbers, and these stay apart.
  return os::Endpoint{node, static_cast<int>(kFirstPort + (number_in("SLURM_JOB_ID") * 61 +
                                                           number_in("SLURM_STEP_ID")) %
                                                              kPorts)};
}

}  // namespace lockstep::detail
