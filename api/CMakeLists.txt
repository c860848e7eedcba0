# libortrain.so: all of ortrain behind include/ortrain/ortrain.h, whose names alone it exports.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(ortrain_library SHARED ${sources})
add_library(ortrain::ortrain ALIAS ortrain_library)
target_link_libraries(ortrain_library PRIVATE ortrain_jobs)
target_include_directories(ortrain_library PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(ortrain_library INTERFACE cxx_std_17)
target_link_options(ortrain_library PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(ortrain_library PROPERTIES OUTPUT_NAME ortrain EXPORT_NAME ortrain
                                                 CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# A program loads its own libstdc++ first, so that must be the one that the bundled libraries need.
if(EXISTS ${ORTRAIN_DEPENDENCY_PREFIX}/conda-meta)
  target_link_libraries(ortrain_library INTERFACE $<BUILD_INTERFACE:${ORTRAIN_DEPENDENCY_PREFIX}lib/libstdc++.so.6>
                                          $<INSTALL_INTERFACE:$<INSTALL_PREFIX>/lib/ortrain/libstdc++.so.6>)
endif()
