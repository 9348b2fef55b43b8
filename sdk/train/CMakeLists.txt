find_package(nlohmann_json 3.10 REQUIRED)

lockstep_library(train
  src/classifier.cpp
  src/dataset.cpp
  src/evaluation.cpp
  src/layers.cpp
  src/optimizers.cpp
  src/parameters.cpp
  src/progress.cpp
  src/sharding.cpp
  src/trainer.cpp)
target_link_libraries(lockstep_train
  PUBLIC Lockstep::job
  PRIVATE lockstep_checks nlohmann_json::nlohmann_json)

add_library(lockstep_all INTERFACE)
add_library(Lockstep::lockstep ALIAS lockstep_all)
target_link_libraries(lockstep_all INTERFACE Lockstep::train)
set_target_properties(lockstep_all PROPERTIES EXPORT_NAME lockstep)
install(TARGETS lockstep_all EXPORT Lockstep)
