# What `cmake --install` writes. It can be moved as a whole, and needs nothing from the build's dependency folder.
# The archive is the components "runtime" and "development", and the wheel "runtime" and "python".
include(CMakePackageConfigHelpers)

get_target_property(products product MANUALLY_ADDED_DEPENDENCIES)
add_dependencies(product ortrain_library)
if(TARGET ortrain_python)
  add_dependencies(product ortrain_python)
endif()
# In a wheel, NVIDIA's wheels lie beside the package.
set(nvidia $ORIGIN/../../nvidia)
set_target_properties(ortrain_library ${products} PROPERTIES INSTALL_RPATH
  "$ORIGIN/../lib/ortrain;${nvidia}/cu13/lib;${nvidia}/cublas/lib;${nvidia}/cudnn/lib;${nvidia}/nccl/lib")
install(TARGETS ${products} RUNTIME DESTINATION bin COMPONENT runtime LIBRARY DESTINATION lib COMPONENT runtime)
install(TARGETS ortrain_library EXPORT ortrain LIBRARY DESTINATION lib COMPONENT runtime)

set(python_is_optional EXCLUDE_FROM_ALL)
function(ortrain_bundle component job)
  if(EXISTS ${ORTRAIN_DEPENDENCY_PREFIX}/conda-meta)
    list(JOIN ARGN " " arguments)
    install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
                    [[${ORTRAIN_DEPENDENCY_PREFIX}bin/python]] -I [[${PROJECT_SOURCE_DIR}/scripts/bundle.py]] ${job}
                    \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\" ${arguments})" COMPONENT ${component}
            ${${component}_is_optional})
  endif()
endfunction()
ortrain_bundle(runtime copy "[[$<TARGET_FILE:ortrain_library>]]" "[[$<TARGET_FILE:ortrain_command>]]")

if(ORTRAIN_PYTHON AND EXISTS ${ORTRAIN_DEPENDENCY_PREFIX}/conda-meta)
  find_program(PATCHELF patchelf REQUIRED NO_CACHE)
  ortrain_bundle(python rename "[[${PATCHELF}]]")
endif()

write_basic_package_version_file(ortrainConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY include/ TYPE INCLUDE COMPONENT development)
install(EXPORT ortrain FILE ortrainConfig.cmake NAMESPACE ortrain:: DESTINATION lib/cmake/ortrain COMPONENT development)
install(FILES ${PROJECT_BINARY_DIR}/ortrainConfigVersion.cmake DESTINATION lib/cmake/ortrain COMPONENT development)
install(DIRECTORY docs/ DESTINATION share/doc/ortrain COMPONENT development)
