// A plugin's tables as this version knows them. It may change at any time.
#pragma once

#include <optional>
#include <vector>

#include <lockstep/plugin/abi.h>

namespace lockstep::detail {

// Copies, in which whatever an older plugin lacks is zero, and no required entry is null.
struct Tables {
  lks_plugin descriptor{};
  lks_backend backend{};
  std::vector<lks_option> options;
  std::vector<lks_operation> operations;
  std::optional<lks_arithmetic> arithmetic;
  std::optional<lks_graphs> graphs;
  std::optional<lks_collectives> collectives;
  std::optional<lks_foreign_memory> foreign_memory;
  std::optional<lks_native> native;
  std::optional<lks_health> health;
};

}  // namespace lockstep::detail
