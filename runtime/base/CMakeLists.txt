# In a conda environment this is GNU libiconv. Unlike glibc's iconv it loads no modules, which slim containers lack.
find_package(Iconv REQUIRED)

shardrun_library(base
  SOURCES checkpoint_folders.cpp encoding.cpp files.cpp gpu_peaks.cpp host_cores.cpp host_memory.cpp
          host_network.cpp input_limits.cpp model_folder.cpp profile.cpp text.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Iconv::Iconv)
