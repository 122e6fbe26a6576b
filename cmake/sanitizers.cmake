# SHARDRUN_SANITIZER instruments our code, and none of its dependencies. scripts/sanitize builds with it and tests.
if(SHARDRUN_SANITIZER STREQUAL "address")
  # Beside ASan, GCC's UBSan ignores log_path. As a trap, undefined behaviour becomes a report of ASan's.
  set(flags -fsanitize=address,undefined,float-cast-overflow -fsanitize-trap=all -fno-sanitize=vptr)
  # Abseil's tables must keep the layout that its library was built with.
  add_compile_definitions(NDEBUG_SANITIZER _GLIBCXX_ASSERTIONS)
elseif(SHARDRUN_SANITIZER STREQUAL "thread")
  set(flags -fsanitize=thread)
else()
  message(FATAL_ERROR "SHARDRUN_SANITIZER is '${SHARDRUN_SANITIZER}'; use address or thread")
endif()

# The tests' models are tiny, so optimising takes longer than it saves.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags};-O0;-g1>")
add_link_options(${flags})

if(SHARDRUN_SANITIZER STREQUAL "thread" AND NOT SHARDRUN_ENGINE_ONLY)
  find_package(gRPC CONFIG REQUIRED)
  add_library(shardrun_grpc_order OBJECT tests/sanitizers/grpc_order.cpp)
  target_link_libraries(shardrun_grpc_order PRIVATE gRPC::grpc)
  target_link_libraries(shardrun_options INTERFACE $<TARGET_OBJECTS:shardrun_grpc_order> absl::status ${CMAKE_DL_LIBS})
endif()
