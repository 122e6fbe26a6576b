shardrun_test(zero_policy LABEL unit SOURCES layout_test.cpp matrix_waves_test.cpp residency_test.cpp LIBRARIES shardrun::zero)
shardrun_test(zero LABEL multirank SOURCES engine_test.cpp
  LIBRARIES shardrun::comm shardrun::memory shardrun::zero)
