add_subdirectory(doctor)
add_subdirectory(train)

add_executable(shardrun-worker main.cpp)
target_link_libraries(shardrun-worker PRIVATE
  shardrun::train
  # Last, since they are not optimised, and the linker keeps the first copy of each inline function.
  shardrun::config shardrun::doctor shardrun::hub rt)
add_dependencies(programs shardrun-worker)
