cmake_minimum_required(VERSION 3.18)
project(dtype_bridge LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
option(DTYPE_BRIDGE_SANITIZE "Build with ASan and UBSan" OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include_directories(csrc csrc/include)
# A fused multiply-add rounds once where torch rounds twice, and the results must match to the bit.
# The vector types never cross a file's boundary, so their calling convention is of no concern.
add_compile_options(-Wall -Wextra -ffp-contract=off -Wno-psabi)
if(DTYPE_BRIDGE_SANITIZE)
  add_compile_options(-O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

pybind11_add_module(_C csrc/python/module.cpp)
target_link_libraries(_C PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# The kernels are compiled once for each instruction set.
function(add_kernels name)
  add_library(${name} OBJECT csrc/kernels/blocks.cpp csrc/kernels/product.cpp)
  target_compile_definitions(${name} PRIVATE KERNELS=${name}_kernels PRODUCT=${name}_product)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_C PRIVATE ${name})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mf16c -mfma)
  add_kernels(avx512 -mavx512bw -mavx512dq -mavx512vl -mf16c -mfma -mbmi2)
  target_compile_definitions(_C PRIVATE HAVE_AVX2)
endif()

install(TARGETS _C DESTINATION dtype_bridge)
install(DIRECTORY csrc/include DESTINATION dtype_bridge)
