find_package(CURL 7.87 REQUIRED)

shardrun_library(hub
  SOURCES cache.cpp http.cpp hub.cpp remote.cpp settings.cpp
  PUBLIC shardrun::base
  PRIVATE CURL::libcurl)
