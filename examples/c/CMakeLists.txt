# cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.13)
project(gdrtransport_examples C)

find_package(gdrtransport 0.1 REQUIRED)

add_executable(hello hello.c)
target_link_libraries(hello PRIVATE gdrtransport::gdrtransport)

add_executable(hello_static hello.c)
target_link_libraries(hello_static PRIVATE gdrtransport::static)

add_executable(jacobi jacobi.c)
target_link_libraries(jacobi PRIVATE gdrtransport::gdrtransport ${CMAKE_DL_LIBS})
# The assembler looks for the PTX along the include path.
target_include_directories(jacobi PRIVATE .)

find_package(MPI COMPONENTS C)
if(MPI_C_FOUND)
  add_executable(mpi_ring mpi_ring.c)
  target_link_libraries(mpi_ring PRIVATE gdrtransport::gdrtransport MPI::MPI_C)
endif()
