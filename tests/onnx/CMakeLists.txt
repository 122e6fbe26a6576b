# The Python tests drive this program, and compare what it computes with ONNX's own cases and ONNX Runtime.
add_executable(onnx_probe probe.cpp)
target_link_libraries(onnx_probe PRIVATE shardrun::onnx)
target_compile_options(onnx_probe PRIVATE -O0)
