find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

shardrun_library(security
  SOURCES access.cpp certificate.cpp credentials.cpp listener.cpp
  PUBLIC shardrun::launcher shardrun::rpc
  PRIVATE gRPC::grpc++_reflection OpenSSL::Crypto)
shardrun_proto(shardrun_security grpc/health/v1/health)
# This code mostly waits for others, so its time to compile matters more than its speed.
target_compile_options(shardrun_security PRIVATE -O0)
