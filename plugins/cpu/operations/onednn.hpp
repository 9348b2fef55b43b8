// Makes oneDNN safe to call when the process exits or memory is short.
#pragma once

namespace lockstep::cpu {

// Call it before each use. Throws if there is no room for the code that oneDNN generates.
void prepare_onednn();

}  // namespace lockstep::cpu
