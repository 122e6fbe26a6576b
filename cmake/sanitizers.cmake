# SHARDRUN_SANITIZER instruments our code, and none of its dependencies. scripts/sanitize builds with it and tests.
set(suppressions ${PROJECT_SOURCE_DIR}/tests/sanitizers)
if(SHARDRUN_SANITIZER STREQUAL "address")
  # Beside ASan, GCC's UBSan ignores log_path. As a trap, undefined behaviour becomes a report of ASan's.
  set(flags -fsanitize=address,undefined,float-cast-overflow -fsanitize-trap=all -fno-sanitize=vptr)
  # Abseil's tables must keep the layout that its library was built with.
  add_compile_definitions(NDEBUG_SANITIZER _GLIBCXX_ASSERTIONS)
  # Protobuf's library fills containers without telling ASan.
  set(options "handle_sigill=1 detect_container_overflow=0 allocator_may_return_null=1")
elseif(SHARDRUN_SANITIZER STREQUAL "thread")
  set(flags -fsanitize=thread)
  set(options "suppressions='${suppressions}/races.txt'")
else()
  message(FATAL_ERROR "SHARDRUN_SANITIZER is '${SHARDRUN_SANITIZER}'; use address or thread")
endif()

# The tests' models are tiny, so optimising takes longer than it saves.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags};-O0;-g1>")
add_link_options(${flags})

# Tests raise SIGSEGV on purpose, and expect it to end the process.
string(APPEND options " handle_segv=0")
# The options are built in, as an agent that ssh starts has none of the tests' environment.
file(CONFIGURE OUTPUT sanitizer.txt CONTENT "${options} log_path='${PROJECT_BINARY_DIR}/reports/report'\n")
file(CONFIGURE OUTPUT sanitizer.cpp CONTENT [[
#pragma GCC visibility push(default)
extern "C" {
const char* __asan_default_options() { return "include='@PROJECT_BINARY_DIR@/sanitizer.txt'"; }
const char* __tsan_default_options() { return __asan_default_options(); }
const char* __lsan_default_options() { return "suppressions='@suppressions@/leaks.txt' print_suppressions=0"; }
}
]])
add_library(shardrun_sanitizer OBJECT ${PROJECT_BINARY_DIR}/sanitizer.cpp)
# They are called before the sanitizer is ready.
target_compile_options(shardrun_sanitizer PRIVATE -fno-sanitize=all -fPIC)
target_link_libraries(shardrun_options INTERFACE $<TARGET_OBJECTS:shardrun_sanitizer>)

if(SHARDRUN_SANITIZER STREQUAL "thread" AND NOT SHARDRUN_ENGINE_ONLY)
  find_package(gRPC CONFIG REQUIRED)
  add_library(shardrun_grpc_order OBJECT tests/sanitizers/grpc_order.cpp)
  target_link_libraries(shardrun_grpc_order PRIVATE gRPC::grpc)
  target_link_libraries(shardrun_options INTERFACE
    $<TARGET_OBJECTS:shardrun_grpc_order> absl::status ${CMAKE_DL_LIBS})
endif()
