find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX REQUIRED)

ortrain_tests(tools ortrain_tools ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
target_sources(tools_tests PRIVATE workbench.cpp)
target_compile_definitions(tools_tests PRIVATE ORTRAIN_STORED_RUNS="${CMAKE_CURRENT_SOURCE_DIR}/stored_runs")
