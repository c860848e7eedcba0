find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(dnnl CONFIG REQUIRED)
find_package(hwy CONFIG REQUIRED)

ortrain_folder(cpu ortrain_ops)
target_link_libraries(ortrain_cpu PRIVATE DNNL::dnnl hwy::hwy OpenMP::OpenMP_CXX)
# Neither math flag changes a result; they let loops with square roots and comparisons be vectorised.
target_compile_options(ortrain_cpu PRIVATE -O2 -fno-math-errno -fno-trapping-math)
# Vector code is compiled once for each instruction set here that the architecture has, and chosen at run time.
target_compile_definitions(ortrain_cpu PRIVATE
  "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128|HWY_SCALAR)")
