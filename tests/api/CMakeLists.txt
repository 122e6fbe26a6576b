# For scripts/bench/coordinator.py.
add_executable(simulated-workers simulated_workers.cpp)
target_link_libraries(simulated-workers PRIVATE shardrun::control)
target_compile_options(simulated-workers PRIVATE -O0)
set_target_properties(simulated-workers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

shardrun_test(api LABEL unit
  SOURCES convert_test.cpp metrics_test.cpp report_test.cpp security_test.cpp streams_test.cpp
  LIBRARIES shardrun::agent_rpc shardrun::api shardrun::report)
