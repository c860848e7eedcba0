# The plug-in's own host code and kernel sources on top of the stand-in. It has the plug-in's file name, in a folder of
# its own, so that any program can be pointed at it. It is never installed or packaged.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/backends/cuda/device/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fno-strict-aliasing)
set_source_files_properties(convolve.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fopenmp-simd")
add_library(ortrain_cuda_stand_in SHARED ${sources} ${kernels})
target_link_libraries(ortrain_cuda_stand_in PRIVATE ortrain_cuda_host)
set(wrapped Create Destroy SetStream GetVersion GetLastErrorString BackendCreateDescriptor BackendDestroyDescriptor
            BackendSetAttribute BackendGetAttribute BackendFinalize BackendExecute)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=cudnn)
target_link_options(ortrain_cuda_stand_in PRIVATE ${wrapped} LINKER:--exclude-libs,ALL)
set_target_properties(ortrain_cuda_stand_in PROPERTIES OUTPUT_NAME ortrain_cuda
                                                       LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand_in)
