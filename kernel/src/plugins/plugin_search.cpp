#include <dlfcn.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <atomic>
#include <cstring>
#include <sstream>

#include <lockstep/detail/logger.hpp>
#include <lockstep/detail/plugins.hpp>
#include <lockstep/os/child.hpp>
#include <lockstep/os/text.hpp>

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;

constexpr std::string_view kPrefix = "liblockstep_";
constexpr std::string_view kSuffix = ".so";
constexpr std::chrono::seconds kProbeTimeout{10};

// Read while the library loads, since the loader may know it by a relative path and the program
// may change its folder later.
const fs::path kInstalledFolder = []() noexcept {
  Dl_info library{};
  std::error_code ignored;
  if (dladdr(&kPrefix, &library) == 0) return fs::path();
  return fs::canonical(library.dli_fname, ignored).parent_path() / "lockstep";
}();

// A file may well have options for a backend that this host lacks, so only a near miss counts.
void warn_of_misspelt_backend(const Config& config, const Settings& settings, const Value& value) {
  const std::string backend = value.key.substr(0, value.key.find('.'));
  std::vector<std::string> names;
  for (const auto& [name, file] : installed_plugins(config)) names.push_back(name);
  if (std::ranges::count(names, backend) > 0) return;
  if (const std::string hint = os::did_you_mean(backend, names); !hint.empty())
    log(settings, LogLevel::warning,
        fmt::format("{} has the key \"{}\", but there is no such backend.{}", value.source,
                    value.key, hint));
}

}  // namespace

std::vector<std::string> search_folders(const Config& config) {
  std::vector<std::string> folders;
  const Value path = config.find("plugin_path").value_or(Value{});
  std::istringstream entries(path.text);
  for (std::string entry; std::getline(entries, entry, ':');) {
    entry = os::trimmed(entry);
    const char* home = std::getenv("HOME");
    if (home != nullptr && (entry == "~" || entry.starts_with("~/"))) entry.replace(0, 1, home);
    // A file's relative folder starts from that file, so that the working folder never matters.
    if (!entry.empty()) folders.push_back(fs::absolute(path.file.parent_path() / entry));
  }
  if (kInstalledFolder.is_absolute()) folders.push_back(kInstalledFolder);
  return folders;
}

std::string first_accelerator(const Config& config, std::string& passed_over) {
  for (const auto& [name, file] : installed_plugins(config)) {
    if (name == "cpu") continue;
    const OrderedJson plugin =
        OrderedJson::parse(probe_plugin(file.path, WrongSettings::are_thrown));
    const bool is_ready = plugin.at("status") == "ready";
    if (is_ready && plugin.at("devices").at(0).at("accelerator") == true) return name;
    if (!is_ready)
      passed_over += fmt::format("\n  not {}: {}", name, plugin.at("reason").get<std::string>());
  }
  return "cpu";
}

std::map<std::string, PluginFile> installed_plugins(const Config& config) {
  std::map<std::string, PluginFile> found;
  for (const std::string& folder : search_folders(config)) {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(folder, ignored)) {
      const std::string file = entry.path().filename();
      if (!file.starts_with(kPrefix) || !file.ends_with(kSuffix)) continue;
      const std::string name = backend_in(entry.path());
      const auto [first, is_new] = found.emplace(name, PluginFile{entry.path(), {}});
      if (!is_new && !fs::equivalent(first->second.path, entry.path(), ignored))
        first->second.shadowed.push_back(entry.path());
    }
  }
  return found;
}

fs::path plugin_named(const std::string& name, const Config& config, std::string_view origin) {
  std::vector<std::string> names;
  for (const auto& [other, file] : installed_plugins(config)) {
    if (other == os::lower_case(name)) return file.path;
    names.push_back(other);
  }
  throw Error(ErrorCode::invalid_setting,
              fmt::format("no backend named \"{}\"{}.{}\n  installed: {}\n  searched: {}", name,
                          origin, os::did_you_mean(name, names),
                          names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")),
                          fmt::join(search_folders(config), ", ")));
}

fs::path choose_plugin(Settings& settings, const Config& config) {
  const auto chosen = config.find("backend");
  const std::string origin =
      fmt::format(" ({})", chosen ? "set by " + chosen->source : "the default");
  std::string message = chosen && !chosen->file.empty()
                            ? fmt::format("the backend is {}{}", settings.backend, origin)
                            : "";
  if (settings.backend == "auto") {
    std::string passed_over;
    settings.backend = first_accelerator(config, passed_over);
    message = fmt::format("the backend auto{} chose {}{}", origin, settings.backend, passed_over);
  }
  fs::path file = plugin_named(settings.backend, config, origin);
  static std::atomic<bool> said{false};
  if (settings.placement.rank == 0 && !message.empty() && !said.exchange(true))
    log(settings, LogLevel::info, message);
  return file;
}

void warn_of_unknown_keys(const Config& config, const Settings& settings,
                          const std::vector<std::string>* options) {
  if (settings.placement.rank != 0) return;
  std::vector<std::string> known(kKernelSettings.begin(), kKernelSettings.end());
  if (options != nullptr) known.insert(known.end(), options->begin(), options->end());
  for (const Value& value : config.stored()) {
    const bool is_judged = value.key.find('.') == std::string::npos ||
                           (options != nullptr && value.key.starts_with(settings.backend + "."));
    if (!is_judged) warn_of_misspelt_backend(config, settings, value);
    if (!is_judged || std::ranges::count(known, value.key) > 0) continue;
    log(settings, LogLevel::warning,
        fmt::format("{} has the unknown key \"{}\".{}", value.source, value.key,
                    os::did_you_mean(value.key, known)));
  }
}

std::string backend_in(const fs::path& file) {
  const std::string stem = file.stem();
  return os::lower_case(stem.substr(stem.starts_with(kPrefix) ? kPrefix.size() : 0));
}

std::string probe_plugin(const fs::path& file, WrongSettings wrong) {
  const auto child = os::run_child({kInstalledFolder / "probe", fs::absolute(file)}, kProbeTimeout);

  // The child describes what it knows before each step that may be its last.
  OrderedJson plugin{{"status", "broken"}, {"reason", "while it starts"}};
  std::string noise;
  std::istringstream lines(child.output);
  for (std::string line; std::getline(lines, line);) {
    OrderedJson report = OrderedJson::parse(line, nullptr, false);
    if (report.is_object() && report.contains("lockstep_probe")) {
      plugin = std::move(report["lockstep_probe"]);
    } else if (!line.empty()) {
      noise = ", saying: " + line.substr(0, 300);
    }
  }
  if (plugin.erase("has_wrong_setting") > 0 && wrong == WrongSettings::are_thrown)
    throw Error(ErrorCode::invalid_setting, plugin.at("reason"));
  if (plugin.erase("finished") == 0) {
    std::string fate = child.signal != 0 ? fmt::format("crashes ({})", strsignal(child.signal))
                                         : "ends the process";
    if (child.timed_out) fate = fmt::format("hangs for more than {} s", kProbeTimeout.count());
    plugin["reason"] =
        fmt::format("it {} {}{}", fate, plugin.at("reason").get<std::string>(), noise);
  }
  return plugin.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

}  // namespace lockstep::detail
