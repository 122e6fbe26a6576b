find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(yaml-cpp REQUIRED)

shardrun_library(hub
  SOURCES cache.cpp dataset_card.cpp dataset_layout.cpp http.cpp hub.cpp remote.cpp settings.cpp
  PUBLIC shardrun::base
  PRIVATE CURL::libcurl OpenSSL::Crypto yaml-cpp::yaml-cpp)
# This code mostly waits for others, so its time to compile matters more than its speed.
target_compile_options(shardrun_hub PRIVATE -O0)
