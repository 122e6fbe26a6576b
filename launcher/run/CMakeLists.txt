shardrun_library(run
  SOURCES accelerate.cpp accelerate_settings.cpp command_line.cpp facade.cpp flags.cpp process.cpp program_job.cpp
  PUBLIC shardrun::sites)
# This code runs once, so its time to compile matters more than its speed.
target_compile_options(shardrun_run PRIVATE -O0)
set_source_files_properties(facade.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDRUN_PYTHON_INSTALL_DIR="${SHARDRUN_PYTHON_INSTALL_DIR}")
