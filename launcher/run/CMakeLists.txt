shardrun_library(run
  SOURCES accelerate.cpp accelerate_settings.cpp command_line.cpp facade.cpp flags.cpp process.cpp program_job.cpp
  PUBLIC shardrun::sites)
# This code runs once, so its time to compile matters more than its speed.
target_compile_options(shardrun_run PRIVATE -O0)
