// All of Lockstep's public API, but for cuda.hpp and hip.hpp, which need a GPU toolkit.
#pragma once

#include <lockstep/arithmetic.hpp>
#include <lockstep/checkpoints.hpp>
#include <lockstep/communicator.hpp>
#include <lockstep/config.hpp>
#include <lockstep/creation.hpp>
#include <lockstep/env.hpp>
#include <lockstep/healing.hpp>
#include <lockstep/health.hpp>
#include <lockstep/layers.hpp>
#include <lockstep/learning.hpp>
#include <lockstep/monitoring.hpp>
#include <lockstep/operation.hpp>
#include <lockstep/reporting.hpp>
#include <lockstep/safetensors.hpp>
#include <lockstep/seeding.hpp>
#include <lockstep/stop_request.hpp>
#include <lockstep/trainer.hpp>
#include <lockstep/tuning.hpp>
