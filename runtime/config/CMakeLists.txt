shardrun_library(config
  SOURCES
    accelerate_keys.cpp batch.cpp chat.cpp data.cpp deepspeed_keys.cpp engine.cpp help.cpp hyperparameters.cpp job_keys.cpp
    keys.cpp launch.cpp lora.cpp optimizer.cpp output.cpp reader.cpp resolve.cpp schedule.cpp settings.cpp sharding.cpp
    dataset.cpp source.cpp syntax.cpp task_keys.cpp values.cpp
  PUBLIC shardrun::base shardrun::optimizers)
# This code runs once, for a millisecond, so its time to compile matters more than its speed.
target_compile_options(shardrun_config PRIVATE -O0)
# But every step reads the hyperparameters.
set_source_files_properties(hyperparameters.cpp PROPERTIES COMPILE_OPTIONS -O2)

if(SHARDRUN_ENGINE_ONLY)
  target_sources(shardrun_config PRIVATE no_yaml.cpp)
else()
  find_package(yaml-cpp REQUIRED)
  target_sources(shardrun_config PRIVATE yaml.cpp)
  target_link_libraries(shardrun_config PRIVATE yaml-cpp::yaml-cpp)
endif()
