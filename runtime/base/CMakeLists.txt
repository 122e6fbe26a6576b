# In a conda environment this is GNU libiconv. Unlike glibc's iconv it loads no modules, which slim containers lack.
find_package(Iconv REQUIRED)

shardrun_library(base
  SOURCES checkpoint_folders.cpp encoding.cpp files.cpp gpu_peaks.cpp host_cores.cpp host_memory.cpp
          host_network.cpp input_limits.cpp model_folder.cpp profile.cpp program.cpp python.cpp text.cpp
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Iconv::Iconv ${CMAKE_DL_LIBS})

set(python "${Python_EXECUTABLE}")
cmake_path(IS_PREFIX CMAKE_INSTALL_PREFIX "${python}" in_prefix)
if(in_prefix)
  cmake_path(RELATIVE_PATH python BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
endif()
set_source_files_properties(python.cpp PROPERTIES COMPILE_DEFINITIONS
  "SHARDRUN_BUILD_PYTHON=\"${python}\";SHARDRUN_PYTHON_INSTALL_DIR=\"${SHARDRUN_PYTHON_INSTALL_DIR}\"")
