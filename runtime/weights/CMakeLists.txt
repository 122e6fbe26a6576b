shardrun_library(weights
  SOURCES cursor.cpp pickle.cpp strided.cpp torch_file.cpp zip.cpp
  PUBLIC shardrun::base)
