find_package(protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

# What the processes say to each other, as plain types.
shardrun_library(protocol
  SOURCES names.cpp
  PUBLIC shardrun::base
  PRIVATE utf8_range::utf8_validity)

set(SHARDRUN_GENERATED ${CMAKE_CURRENT_BINARY_DIR}/generated CACHE INTERNAL "")
file(MAKE_DIRECTORY ${SHARDRUN_GENERATED})

# shardrun_proto(TARGET PATH...)
# Adds the messages and services of proto/PATH.proto to TARGET, which is of the calling folder.
function(shardrun_proto target)
  foreach(path ${ARGN})
    set(stem ${SHARDRUN_GENERATED}/${path})
    add_custom_command(
      OUTPUT ${stem}.pb.h ${stem}.pb.cc ${stem}.grpc.pb.h ${stem}.grpc.pb.cc
      COMMAND protobuf::protoc --proto_path=${PROJECT_SOURCE_DIR}/proto --cpp_out=${SHARDRUN_GENERATED}
        --grpc_out=${SHARDRUN_GENERATED} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
        ${path}.proto
      DEPENDS ${PROJECT_SOURCE_DIR}/proto/${path}.proto)
    target_sources(${target} PRIVATE ${stem}.pb.cc)
    file(STRINGS ${PROJECT_SOURCE_DIR}/proto/${path}.proto services REGEX "^service ")
    if(services)
      target_sources(${target} PRIVATE ${stem}.grpc.pb.cc)
    endif()
    set_source_files_properties(${stem}.pb.cc ${stem}.grpc.pb.cc PROPERTIES COMPILE_OPTIONS "-O1;-w")
  endforeach()
endfunction()

# The same over gRPC. A worker needs `rpc`, and the launcher both.
shardrun_library(rpc SOURCES channel.cpp PUBLIC shardrun::protocol gRPC::grpc++ protobuf::libprotobuf)
target_include_directories(shardrun_rpc SYSTEM PUBLIC ${SHARDRUN_GENERATED})
shardrun_proto(shardrun_rpc shardrun/v1/position shardrun/v1/job shardrun/v1/control)

shardrun_library(agent_rpc PUBLIC shardrun::rpc)
shardrun_proto(shardrun_agent_rpc shardrun/v1/agents)
