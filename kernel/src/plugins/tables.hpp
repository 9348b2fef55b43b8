// Reads the tables of a plugin, which may be older or newer than the kernel.
#pragma once

#include <lockstep/detail/tables.hpp>

namespace lockstep::detail {

// Throws, with the cause alone, if one is of a later major version or lacks a required entry.
[[nodiscard]] Tables read_tables(const lks_plugin& given);

}  // namespace lockstep::detail
