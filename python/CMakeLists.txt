# The package ortrain. In a build tree it lies in python/, ready for PYTHONPATH.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(ortrain_python STABLE_ABI NB_SUPPRESS_WARNINGS core.cpp)
target_link_libraries(ortrain_python PRIVATE ortrain::ortrain)
set(package ${PROJECT_BINARY_DIR}/python/ortrain)
set_target_properties(ortrain_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
                                                INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/lib/ortrain")

file(GLOB files CONFIGURE_DEPENDS ortrain/*.py ortrain/*.pyi ortrain/py.typed)
list(APPEND files ${PROJECT_SOURCE_DIR}/models/export/from_pytorch.py)
file(MAKE_DIRECTORY ${package})
foreach(file ${files})
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${package}/${name} SYMBOLIC)
endforeach()
if(SKBUILD)
  install(FILES ${files} DESTINATION . COMPONENT python)
  install(TARGETS ortrain_python LIBRARY DESTINATION . COMPONENT python)
endif()
