shardrun_library(comm
  SOURCES backend_transport.cpp call.cpp collectives.cpp connect.cpp gloo.cpp nccl.cpp runner.cpp shared_segment.cpp
          shm_link.cpp stream_event.cpp transport.cpp
  PUBLIC shardrun::base shardrun::ops shardrun::torch
  PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(gloo.cpp PROPERTIES COMPILE_DEFINITIONS USE_C10D_GLOO)

find_path(GLOO_INCLUDE_DIR gloo/rendezvous/store.h PATHS ${TORCH_INCLUDE_DIRS} NO_DEFAULT_PATH)
if(NOT GLOO_INCLUDE_DIR)
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT stand_ins/gloo/${header}.h CONTENT "#include \"runtime/comm/gloo_declarations.h\"\n")
  endforeach()
  set_source_files_properties(gloo.cpp PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/stand_ins)
endif()
