# See Note [The CUDA module].
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(choose_architectures ON)
endif()
enable_language(CUDA)

if(choose_architectures)
  # Code for x.0 also runs on x.y. The newest keeps its PTX too, for GPUs to come.
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  set(architectures "")
  foreach(architecture 70 75 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND architectures ${architecture}-real)
      set(newest ${architecture})
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES ${architectures} ${newest}-virtual CACHE STRING "GPU architectures" FORCE)
endif()

# Debian 12's CMake is one patch too old to know the flag.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

# The C++ compiler's options, for compiling and for linking, are not for nvcc and the compiler that it uses.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")
set(CMAKE_MODULE_LINKER_FLAGS "")

# In one batch, since nvcc reads CUDA's headers again for each source and architecture.
add_library(cuda_module MODULE
  activations.cu bands.cu cross_entropy.cu flat.cu module.cu norms.cu quantised.cu rotate.cu sums.cu update.cu)
set_target_properties(cuda_module PROPERTIES
  PREFIX "" OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/shardrun
  CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden
  INSTALL_RPATH "" INSTALL_RPATH_USE_LINK_PATH OFF LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(cuda_module PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(cuda_module PRIVATE shardrun_optimizer_list)
# Assertions stay on: they are how a kernel reports a bad label.
target_compile_options(cuda_module PRIVATE --fmad=false -UNDEBUG -Xfatbin=-compress-all -Wno-deprecated-gpu-targets
  --threads=0 --ptxas-options=--warn-on-spills,--warn-on-local-memory-usage)
target_link_options(cuda_module PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,--no-undefined,--gc-sections)
install(TARGETS cuda_module LIBRARY DESTINATION lib/shardrun)
