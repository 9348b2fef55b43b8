// The subcommands that only read or write settings and plugins. Each adds itself to the parser,
// which then runs it.
#pragma once

#include <CLI/App.hpp>

namespace lockstep::cli {

void add_config_command(CLI::App& app);

// `status` is set to 1 for a plugin that is broken.
void add_plugin_commands(CLI::App& app, int& status);

}  // namespace lockstep::cli
