find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX REQUIRED)
find_package(nlohmann_json REQUIRED)

ortrain_tests(cli ortrain_cli nlohmann_json::nlohmann_json ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf)
target_sources(cli_tests PRIVATE workbench.cpp)
target_compile_definitions(cli_tests PRIVATE ORTRAIN_STORED_RUNS="${CMAKE_CURRENT_SOURCE_DIR}/stored_runs")
