// Loads one plugin and describes it, for probe_plugin, in a process that the plugin may end.
#include <nlohmann/json.hpp>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <fstream>

#include <lockstep/collectives/call.hpp>
#include <lockstep/detail/backend.hpp>
#include <lockstep/os/numa.hpp>

#include "bare_plugin.hpp"

namespace lockstep::detail {
namespace {

using Json = nlohmann::ordered_json;

void report(Json& plugin, const char* status, const std::string& reason) {
  plugin["status"] = status;
  plugin["reason"] = reason;
  // On a line of its own, whatever the plugin has printed.
  std::printf("\n%s\n", Json{{"lockstep_probe", plugin}}
                            .dump(-1, ' ', false, Json::error_handler_t::replace)
                            .c_str());
  std::fflush(stdout);
}

std::string text_of(const char* text) { return text != nullptr ? text : ""; }

// The names of the bits that are set, from the lowest, as far as this version knows them.
Json names_in(std::uint64_t bits, std::string_view (*name_of)(int)) {
  Json names = Json::array();
  for (int bit = 0; bit < 64 && name_of(bit) != "unknown"; ++bit) {
    if ((bits & LKS_BIT(bit)) != 0) names.push_back(name_of(bit));
  }
  return names;
}

void describe_tables(const Tables& loaded, Json& plugin) {
  const lks_plugin& descriptor = loaded.descriptor;
  plugin["version"] = text_of(descriptor.version);
  plugin["description"] = text_of(descriptor.description);
  plugin["abi"] = std::to_string(descriptor.abi_major) + "." + std::to_string(descriptor.abi_minor);
  for (const char* list : {"devices", "options", "extensions", "operations", "collectives"})
    plugin[list] = Json::array();
  plugin["streams"] = {"compute", "upload", "download", "communication"};

  for (const lks_option& option : loaded.options) {
    const bool is_known = option.type >= 0 && option.type < std::ssize(kOptionTypes);
    plugin["options"].push_back({{"name", option.name},
                                 {"type", kOptionTypes.at(is_known ? option.type : 0)},
                                 {"default", text_of(option.default_value)},
                                 {"help", text_of(option.help)}});
  }
  for (const char* name : {LKS_EXTENSION_OPERATIONS, LKS_EXTENSION_COLLECTIVES,
                           LKS_EXTENSION_FOREIGN_MEMORY, LKS_EXTENSION_NATIVE, LKS_EXTENSION_HEALTH,
                           LKS_EXTENSION_ARITHMETIC, LKS_EXTENSION_GRAPHS}) {
    if (descriptor.extension != nullptr && descriptor.extension(name) != nullptr)
      plugin["extensions"].push_back(name);
  }
  for (const lks_operation& entry : loaded.operations) {
    plugin["operations"].push_back({{"name", entry.name},
                                    {"signature", entry.signature},
                                    {"types", names_in(entry.types, plugin::type_name)}});
  }
  if (loaded.collectives)
    plugin["collectives"] = names_in(loaded.collectives->kinds, collectives::collective_name);
}

Json health_of(const Tables& tables, const std::string& pci) {
  lks_health_report report{sizeof(lks_health_report), LKS_HEALTH_UNKNOWN, -1,
                           "the backend reports none"};
  if (tables.health) {
    report = {sizeof(lks_health_report), 0, 0, {}};
    tables.health->read(pci.c_str(), &report);
  }
  return {
      {"lost", report.state != LKS_HEALTH_UNKNOWN ? Json(report.state == LKS_HEALTH_LOST) : Json()},
      {"uncorrected_errors",
       report.uncorrected_errors >= 0 ? Json(report.uncorrected_errors) : Json()},
      {"detail", std::string(report.detail, strnlen(report.detail, sizeof(report.detail)))}};
}

Json description_of(const Tables& tables, const lks_device_info& info) {
  const std::string pci(info.pci_address, strnlen(info.pci_address, sizeof(info.pci_address)));
  const std::optional<int> node = os::numa_node_at(pci);
  return {{"name", std::string(info.name, strnlen(info.name, sizeof(info.name)))},
          {"memory_bytes", info.memory_bytes},
          {"pci_address", pci.empty() ? Json() : Json(pci)},
          {"numa_node", node ? Json(*node) : Json()},
          {"health", health_of(tables, pci)},
          {"accelerator", (info.flags & LKS_DEVICE_ACCELERATOR) != 0},
          {"asynchronous", (info.flags & LKS_DEVICE_ASYNCHRONOUS) != 0},
          {"host_addressable", (info.flags & LKS_DEVICE_HOST_ADDRESSABLE) != 0}};
}

// This opens no device.
void describe_devices(const BarePlugin& loaded, Json& plugin) {
  const lks_backend& backend = loaded.tables.backend;
  int32_t count = 0;
  call("", backend.device_count, &loaded.host, &count);
  if (count <= 0) throw Error(ErrorCode::no_device, "it has no device");
  for (int32_t index = 0; index < count; ++index) {
    lks_device_info info{};
    info.struct_size = sizeof(info);
    call("", backend.device_describe, &loaded.host, index, &info);
    plugin["devices"].push_back(description_of(loaded.tables, info));
  }
}

void probe(const char* file) {
  Json plugin;
  const char* status = "ready";
  std::string reason;
  try {
    report(plugin, "broken", "while it loads");
    describe_tables(Plugin::load(file), plugin);
    report(plugin, "broken", "while it looks for devices");
    describe_devices(BarePlugin(file), plugin);
  } catch (...) {
    const Error error = as_error(std::current_exception());
    status = error.code() == ErrorCode::no_device ? "no-device" : "broken";
    reason = error.what();
    if (error.code() == ErrorCode::invalid_setting) plugin["has_wrong_setting"] = true;
  }
  plugin["finished"] = true;
  report(plugin, status, reason);
}

}  // namespace
}  // namespace lockstep::detail

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): the parent reports a crash.
  if (argc != 2) return 2;
  const rlimit no_core_file{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  lockstep::detail::probe(argv[1]);
  _exit(0);  // Without the plugin's exit handlers.
}
