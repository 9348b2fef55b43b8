// Starts an Env and closes it.
#include <lockstep/env.hpp>

int main() { lockstep::Env().close(); }
