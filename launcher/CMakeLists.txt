find_package(CLI11 CONFIG REQUIRED)

# The parts that need neither gRPC nor Asio.
shardrun_library(launcher
  SOURCES
    agent/inventory.cpp agent/oom_watch.cpp agent/worker_process.cpp
    core/coordinator.cpp core/faults.cpp core/placement.cpp core/store.cpp core/stragglers.cpp core/watchdog.cpp
    output/console.cpp output/folder_claim.cpp output/log_files.cpp
    output/output_folder.cpp output/records.cpp output/reports.cpp output/step_log.cpp
  PUBLIC shardrun::protocol
  PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(agent/inventory.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDRUN_BUILT_WITH_CUDA=$<BOOL:${SHARDRUN_CUDA}>)

add_executable(shardrun
  main.cpp agent/agent.cpp commands/train.cpp
  coordinator/job_runner.cpp coordinator/switchboard.cpp)
target_link_libraries(shardrun PRIVATE shardrun::launcher shardrun::agent_rpc shardrun::config CLI11::CLI11)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDRUN_VERSION="${PROJECT_VERSION}"
  # CLI11 runs once, and takes far longer to optimise than that saves.
  COMPILE_OPTIONS -O0)
add_dependencies(programs shardrun)

# These add their sources to the two targets above, or link libraries of their own to them.
foreach(folder security sites run)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder})
  endif()
endforeach()
include(api.cmake)
