add_executable(hub_probe hub_probe.cpp)
target_link_libraries(hub_probe PRIVATE shardrun::hub)
