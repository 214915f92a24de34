# A project of its own, which finds an installed ampc:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=DIR && cmake --build build

cmake_minimum_required(VERSION 3.25)
project(train-fashion LANGUAGES CXX)

find_package(ampc 0.1 REQUIRED)
find_package(ZLIB REQUIRED)

add_executable(train-fashion train_fashion.cpp)
target_compile_features(train-fashion PRIVATE cxx_std_20)
target_link_libraries(train-fashion PRIVATE ampc::ampc ZLIB::ZLIB)
