// For the programs that look at a plugin without starting an Env.
#pragma once

#include <cstdio>

#include <lockstep/detail/plugins.hpp>

namespace lockstep::detail {

// A plugin that is loaded into this process, and a host for it that has no Env: it logs plainly and
// runs loops on the caller. The options and the device follow the settings.
class BarePlugin {
 public:
  explicit BarePlugin(const std::filesystem::path& file);
  BarePlugin(const BarePlugin&) = delete;
  BarePlugin& operator=(const BarePlugin&) = delete;

  Tables tables;
  lks_host host{};
  int device = 0;

 private:
  std::map<std::string, std::string, std::less<>> options_;
};

inline BarePlugin::BarePlugin(const std::filesystem::path& file) {
  const Config config({});
  const Plugin plugin = Plugin::load(file);
  tables = plugin;
  options_ = plugin.option_values(config);
  if (const auto chosen = config.find("device"))
    device = static_cast<int>(chosen->integer(0, INT32_MAX));
  host = {
      .struct_size = sizeof(lks_host),
      .context = this,
      .log =
          [](void*, int32_t level, const char* message) {
            if (level <= LKS_LOG_INFO) std::fprintf(stderr, "%s\n", message);
          },
      .option =
          [](void* self, const char* name) {
            const auto& values = static_cast<BarePlugin*>(self)->options_;
            const auto found = values.find(name);
            return found != values.end() ? found->second.c_str() : nullptr;
          },
      .parallel_for =
          [](void*, uint64_t count, void (*body)(void*, uint64_t), void* argument) {
            for (uint64_t index = 0; index < count; ++index) body(argument, index);
          },
  };
}

}  // namespace lockstep::detail
