#include <cstring>

#include <lockstep/detail/backend.hpp>
#include <lockstep/health.hpp>
#include <lockstep/os/numa.hpp>

namespace lockstep {

Health health(const Runtime& runtime) {
  const auto& table = detail::tables_of(runtime).health;
  if (!table) return {{}, {}, "the " + runtime.settings().backend + " backend reports no health"};

  lks_health_report report{};
  report.struct_size = sizeof(report);
  table->read(runtime.device().pci_address, &report);
  Health result{{}, {}, {report.detail, strnlen(report.detail, sizeof(report.detail))}};
  if (report.state != LKS_HEALTH_UNKNOWN) result.lost = report.state == LKS_HEALTH_LOST;
  if (report.uncorrected_errors >= 0) result.uncorrected_errors = report.uncorrected_errors;
  return result;
}

std::optional<int> numa_node(const Runtime& runtime) {
  return os::numa_node_at(runtime.device().pci_address);
}

}  // namespace lockstep
