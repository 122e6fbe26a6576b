shardrun_test(checkpoint LABEL unit
  SOURCES safetensors_test.cpp saver_test.cpp snapshot_test.cpp start_test.cpp
  LIBRARIES shardrun::checkpoint)
