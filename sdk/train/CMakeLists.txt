find_package(nlohmann_json 3.10 REQUIRED)

lockstep_library(train
  src/callback.cpp
  src/classifier.cpp
  src/data_loader.cpp
  src/dataset.cpp
  src/dispatcher.cpp
  src/evaluation.cpp
  src/gradient_scaler.cpp
  src/layers.cpp
  src/metrics.cpp
  src/metrics_log.cpp
  src/monitoring.cpp
  src/optimizers.cpp
  src/parameter_sets.cpp
  src/parameters.cpp
  src/passes.cpp
  src/progress.cpp
  src/progress_display.cpp
  src/resuming.cpp
  src/samplers.cpp
  src/step_engine.cpp
  src/stepper.cpp
  src/timer.cpp
  src/trainer.cpp
  src/training.cpp
  src/tuning.cpp)
lockstep_install_headers()
target_link_libraries(lockstep_train
  PUBLIC Lockstep::job
  PRIVATE lockstep_checks nlohmann_json::nlohmann_json)

add_library(lockstep_all INTERFACE)
add_library(Lockstep::lockstep ALIAS lockstep_all)
target_link_libraries(lockstep_all INTERFACE Lockstep::train)
set_target_properties(lockstep_all PROPERTIES EXPORT_NAME lockstep)
install(TARGETS lockstep_all EXPORT Lockstep)
