find_package(protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

# What the processes say to each other, as plain types.
shardrun_library(protocol
  SOURCES names.cpp
  PUBLIC shardrun::base
  PRIVATE utf8_range::utf8_validity)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
set(stem ${generated}/shardrun/v1/control)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${stem}.pb.h ${stem}.pb.cc ${stem}.grpc.pb.h ${stem}.grpc.pb.cc
  COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=${generated}
    --grpc_out=${generated} --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
    shardrun/v1/control.proto
  DEPENDS shardrun/v1/control.proto)
set_source_files_properties(${stem}.pb.cc ${stem}.grpc.pb.cc PROPERTIES COMPILE_OPTIONS "-O1;-w")

# The same over gRPC.
shardrun_library(rpc
  SOURCES ${stem}.pb.cc ${stem}.grpc.pb.cc channel.cpp convert.cpp
  PUBLIC shardrun::protocol gRPC::grpc++ protobuf::libprotobuf)
target_include_directories(shardrun_rpc SYSTEM PUBLIC ${generated})
