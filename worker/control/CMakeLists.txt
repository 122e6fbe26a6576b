shardrun_library(control_state SOURCES control.cpp PUBLIC shardrun::base)
if(SHARDRUN_ENGINE_ONLY)
  shardrun_library(control SOURCES no_coordinator.cpp PUBLIC shardrun::control_state)
else()
  shardrun_library(control
    SOURCES injection.cpp join.cpp link.cpp
    PUBLIC shardrun::control_state shardrun::protocol
    PRIVATE shardrun::rpc)
endif()
