find_package(CLI11 CONFIG REQUIRED)

# The parts that need neither gRPC nor Asio.
shardrun_library(launcher
  SOURCES
    agent/checks.cpp agent/inventory.cpp agent/lease_keeper.cpp
    agent/output_pump.cpp agent/worker_process.cpp
    core/coordinator.cpp core/coordinator_nodes.cpp core/coordinator_requests.cpp core/faults.cpp
    core/leases.cpp core/placement.cpp core/preflight.cpp core/roster.cpp core/store.cpp core/stragglers.cpp
    core/watchdog.cpp
    output/console.cpp output/console_queue.cpp output/contact.cpp output/folder_claim.cpp
    output/metrics.cpp output/output_folder.cpp output/own_files.cpp
    output/records.cpp output/status_text.cpp output/step_log.cpp output/trackers.cpp
    system/network.cpp system/this_host.cpp
  PUBLIC shardrun::protocol
  PRIVATE shardrun::config rt ${CMAKE_DL_LIBS})
set_source_files_properties(agent/inventory.cpp PROPERTIES
  # It runs once. Unoptimised, the version stays a string, which a test replaces in a copy of the program.
  COMPILE_OPTIONS -O0
  COMPILE_DEFINITIONS SHARDRUN_VERSION="${PROJECT_VERSION}")

# What the Job service and its clients are made of.
shardrun_library(api
  SOURCES api/follower.cpp api/journal.cpp api/logs.cpp api/narrator.cpp api/status_screen.cpp
  PUBLIC shardrun::launcher shardrun::rpc shardrun::security)

foreach(folder report run security sites)
  add_subdirectory(${folder})
endforeach()

# Little time is spent in these, and optimising gRPC's and Asio's templates takes long.
add_library(shardrun_unoptimised OBJECT
  agent/agent.cpp agent/agent_link.cpp agent/rendezvous.cpp agent/rank_process.cpp
  commands/agent.cpp commands/remote.cpp commands/target.cpp
  commands/output_check.cpp commands/train.cpp coordinator/front_door.cpp coordinator/launch.cpp coordinator/starters.cpp main.cpp)
target_compile_options(shardrun_unoptimised PRIVATE -O0)
set_source_files_properties(main.cpp PROPERTIES COMPILE_DEFINITIONS SHARDRUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(shardrun_unoptimised PUBLIC
  shardrun::launcher shardrun::agent_rpc shardrun::config CLI11::CLI11 shardrun::api shardrun::report
  shardrun::sites shardrun::run)

# These serve heartbeats. They are linked first, and the linker keeps a template's first copy.
add_executable(shardrun coordinator/job_runner.cpp coordinator/job_service.cpp coordinator/switchboard.cpp)
target_link_libraries(shardrun PRIVATE shardrun_unoptimised)
add_dependencies(programs shardrun)
