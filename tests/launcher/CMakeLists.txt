# For the end-to-end tests, which name it in SHARDRUN_WORKER.
add_executable(fake-worker fake_worker.cpp)
target_link_libraries(fake-worker PRIVATE shardrun::control shardrun::config)
target_compile_options(fake-worker PRIVATE -O0)
set_target_properties(fake-worker PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)

add_library(fake_driver MODULE fake_driver.cpp)

shardrun_test(launcher LABEL unit
  SOURCES
    cluster_test.cpp coordinator_test.cpp node_test.cpp output_test.cpp random_events_test.cpp store_test.cpp
  LIBRARIES shardrun::launcher)
target_compile_definitions(launcher_test PRIVATE FAKE_DRIVER_PATH="$<TARGET_FILE:fake_driver>")
add_dependencies(launcher_test fake_driver)
