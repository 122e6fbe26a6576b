# The server, the Job service and its clients.
target_sources(shardrun_launcher PRIVATE output/contact.cpp)
shardrun_library(api
  SOURCES api/follower.cpp api/journal.cpp api/logs.cpp api/narrator.cpp api/status_screen.cpp
  PUBLIC shardrun::launcher shardrun::job_rpc shardrun::security)
target_sources(shardrun PRIVATE commands/remote.cpp commands/target.cpp coordinator/server.cpp)
add_subdirectory(report)
target_link_libraries(shardrun PRIVATE shardrun::api shardrun::report)
