find_package(protobuf CONFIG REQUIRED)
find_package(gRPC CONFIG REQUIRED)

shardrun_library(report
  SOURCES chart.cpp event_files.cpp history.cpp report_html.cpp run_reports.cpp
  PUBLIC shardrun::launcher
  PRIVATE protobuf::libprotobuf absl::crc32c)
target_include_directories(shardrun_report SYSTEM PRIVATE ${SHARDRUN_GENERATED})
shardrun_proto(shardrun_report tensorboard/event)
