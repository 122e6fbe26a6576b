set(sources chat_keys_test.cpp data_files_test.cpp deepspeed_test.cpp job_test.cpp keys_page.cpp keys_test.cpp
  optimizers_test.cpp)
if(NOT SHARDRUN_ENGINE_ONLY)
  list(APPEND sources accelerate_test.cpp)
endif()
shardrun_test(config LABEL unit SOURCES ${sources} LIBRARIES shardrun::config)
