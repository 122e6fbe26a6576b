# The server, the Job service and its clients.
target_sources(shardrun_launcher PRIVATE output/contact.cpp)
target_sources(shardrun PRIVATE commands/remote.cpp commands/target.cpp coordinator/server.cpp)
target_link_libraries(shardrun PRIVATE shardrun::job_rpc)
