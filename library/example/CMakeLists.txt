cmake_minimum_required(VERSION 3.25)
project(train LANGUAGES C CXX)

find_package(shardrun REQUIRED)
add_executable(train train.cpp)
target_link_libraries(train PRIVATE shardrun::engine)
