// Tells the launcher now and then whether an Env gets anything done.
#pragma once

#include "meeting/venue.hpp"

namespace lockstep::detail {

// Until the Env ends, if the launcher has asked for it. A second call does nothing.
void start_pulse(const Runtime& runtime, const std::shared_ptr<const Venue>& venue);

}  // namespace lockstep::detail
