// The options of `lockstep run` on the command line.
#pragma once

#include <CLI/App.hpp>

#include "run/options.hpp"

namespace lockstep::cli {

// Adds the subcommand, which fills in all of `options` but the command.
CLI::App& add_run_command(CLI::App& app, RunOptions& options);

}  // namespace lockstep::cli
