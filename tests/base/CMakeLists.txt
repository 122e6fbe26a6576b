shardrun_test(base LABEL unit SOURCES base_test.cpp profile_test.cpp LIBRARIES shardrun::base)
