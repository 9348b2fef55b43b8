// Tells the launcher now and then whether an Env gets anything done.
#pragma once

#include <lockstep/rendezvous/rendezvous.hpp>

namespace lockstep::detail {

// Until the Env ends, if the launcher has asked for it. A second call does nothing.
void start_heartbeat(const Runtime& runtime, const std::shared_ptr<const Rendezvous>& rendezvous);

}  // namespace lockstep::detail
