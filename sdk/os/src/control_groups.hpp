// Finds the folders that hold this process's limits.
#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace lockstep::os {

struct ControlGroup {
  std::filesystem::path folder;
  bool is_version2;
};

// The process's own for this controller, and its ancestors.
inline std::vector<ControlGroup> control_groups(const std::filesystem::path& root,
                                                const std::string& controller) {
  std::vector<ControlGroup> found;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    const bool version2 = controllers.empty();
    if (!version2 && ("," + controllers + ",").find("," + controller + ",") == std::string::npos)
      continue;
    const auto mount = root / "sys/fs/cgroup" / (version2 ? "" : controller);
    // In a container the group's own folder is often the mount itself, which this reaches too.
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      found.push_back({mount / group, version2});
      if (group.empty()) break;
    }
  }
  return found;
}

}  // namespace lockstep::os
