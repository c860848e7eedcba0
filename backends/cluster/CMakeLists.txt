add_library(ortrain_cluster STATIC backend.cpp launcher.cpp)
target_link_libraries(ortrain_cluster PUBLIC ortrain_runtime ${CMAKE_DL_LIBS})

# MPI is in a plug-in, which only a process under a launcher loads.
find_path(ORTRAIN_MPI_INCLUDE mpi.h PATH_SUFFIXES openmpi mpi)
find_library(ORTRAIN_MPI_LIBRARY mpi)
if(ORTRAIN_MPI_INCLUDE AND ORTRAIN_MPI_LIBRARY)
  add_library(ortrain_mpi MODULE mpi_network.cpp)
  target_include_directories(ortrain_mpi SYSTEM PRIVATE ${ORTRAIN_MPI_INCLUDE})
  target_compile_definitions(ortrain_mpi PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
  target_link_libraries(ortrain_mpi PRIVATE ortrain_runtime ${ORTRAIN_MPI_LIBRARY})
  add_dependencies(product ortrain_mpi)
endif()
