// Reports a trainer's progress on standard output.
#pragma once

#include <lockstep/trainer.hpp>

namespace lockstep::detail {

// Adds the listeners that the trainer's `progress` option calls for.
void show_progress(Trainer& trainer);

}  // namespace lockstep::detail
