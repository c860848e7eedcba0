find_package(Protobuf CONFIG REQUIRED)
find_package(ONNX REQUIRED)
find_package(libzip CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)

ortrain_folder(models ortrain_ops)
target_link_libraries(ortrain_models PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf libzip::zip yaml-cpp::yaml-cpp)
