add_subdirectory(doctor)
add_subdirectory(train)

set(libraries
  shardrun::train shardrun::rank shardrun::zero shardrun::comm shardrun::ops shardrun::kernels shardrun::update
  shardrun::offload shardrun::memory shardrun::models shardrun::onnx shardrun::data shardrun::checkpoint
  shardrun::weights shardrun::base
  # These are not optimised, and the linker keeps the first copy of each inline function. So they come last, and
  # whatever has to be fast is named above, though `train` would bring it too.
  shardrun::config shardrun::doctor shardrun::hub rt)

add_executable(shardrun-worker main.cpp)
target_link_libraries(shardrun-worker PRIVATE ${libraries})
add_dependencies(programs shardrun-worker)

# The Python package has the engine already, and a process must have only one. So that library comes first, and this
# one gets only what it lacks.
add_library(shardrun_python_worker MODULE python_main.cpp)
target_link_libraries(shardrun_python_worker PRIVATE shardrun::engine ${libraries})
target_link_options(shardrun_python_worker PRIVATE LINKER:--no-undefined)
file(RELATIVE_PATH to_libraries /${SHARDRUN_PYTHON_INSTALL_DIR}/shardrun /lib)
set_target_properties(shardrun_python_worker PROPERTIES OUTPUT_NAME shardrun-worker
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/shardrun
  INSTALL_RPATH "$ORIGIN/${to_libraries};$ORIGIN/../../lib")
install(TARGETS shardrun_python_worker LIBRARY DESTINATION ${SHARDRUN_PYTHON_INSTALL_DIR}/shardrun)
