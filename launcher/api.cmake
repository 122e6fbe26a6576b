# The server, the Job service and its clients.
target_sources(shardrun_launcher PRIVATE output/contact.cpp)
shardrun_library(api
  SOURCES api/journal.cpp api/logs.cpp api/narrator.cpp
  PUBLIC shardrun::launcher shardrun::job_rpc shardrun::security)
target_sources(shardrun PRIVATE commands/remote.cpp commands/target.cpp coordinator/server.cpp)
target_link_libraries(shardrun PRIVATE shardrun::api)
