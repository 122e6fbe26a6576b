shardrun_library(optim SOURCES loss_scaler.cpp schedule.cpp)
