shardrun_library(sites
  SOURCES find_site.cpp forwarding.cpp host_list.cpp hostfile.cpp scontrol.cpp slurm.cpp ssh.cpp
  PUBLIC shardrun::launcher shardrun::config)
# This code runs once, so its time to compile matters more than its speed.
target_compile_options(shardrun_sites PRIVATE -O0)
