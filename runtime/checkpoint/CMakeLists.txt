find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

shardrun_library(checkpoint
  SOURCES checksum.cpp disk.cpp export_plan.cpp file_claims.cpp float_types.cpp folder.cpp group.cpp manifest.cpp
          model_export.cpp planned_tensors.cpp reader.cpp safetensors.cpp saver.cpp snapshot.cpp start.cpp
          weight_edits.cpp
  PUBLIC shardrun::base
  PRIVATE shardrun::weights)
# Of LibTorch it takes only the 16-bit floats, which are all in headers.
target_include_directories(shardrun_checkpoint SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${TORCH_INCLUDE_DIRS})
