if(SHARDRUN_CUDA)
  set(nccl nccl_cuda.cpp)
else()
  set(nccl nccl_none.cpp)
endif()

shardrun_library(comm
  SOURCES backend_transport.cpp call.cpp connect.cpp gloo.cpp group.cpp runner.cpp shared_segment.cpp
          shm_link.cpp transport.cpp ${nccl}
  PUBLIC shardrun::base shardrun::ops shardrun::torch)
set_source_files_properties(gloo.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)
set_source_files_properties(nccl_cuda.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_NCCL)

find_path(GLOO_INCLUDE_DIR gloo/rendezvous/store.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NOT GLOO_INCLUDE_DIR)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT stand_ins/gloo/${header}.h CONTENT "#include \"runtime/comm/gloo_declarations.h\"\n")
  endforeach()
  set_source_files_properties(gloo.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
endif()

if(SHARDRUN_CUDA)
  # A pip wheel of LibTorch keeps NCCL in a package beside it.
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include REQUIRED)
  target_include_directories(shardrun_comm SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
endif()
