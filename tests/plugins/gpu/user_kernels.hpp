// A user's own device code, for native_test.cpp.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include <lockstep/random.hpp>

void launch_increment(cudaStream_t stream, std::span<float> values, unsigned blocks = 1);
void launch_draw(cudaStream_t stream, std::span<float> values, lockstep::RandomPosition start);
