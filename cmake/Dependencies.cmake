# Under pip and FetchContent nobody has run ./run, so the build fetches the pinned dependencies itself.
if(SKBUILD OR NOT PROJECT_IS_TOP_LEVEL)
  set(by_default ON)
endif()
option(ORTRAIN_FETCH_DEPENDENCIES "Install dependencies.txt from conda-forge into the user's cache" ${by_default})

if(ORTRAIN_FETCH_DEPENDENCIES)
  # pip's isolation would hide pip itself, which is the last resort for fetching.
  execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH bash ${PROJECT_SOURCE_DIR}/run dependencies
                  OUTPUT_VARIABLE prefix OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  list(PREPEND CMAKE_PREFIX_PATH ${prefix})
endif()
