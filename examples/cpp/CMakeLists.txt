cmake_minimum_required(VERSION 3.20)
project(stretto_example LANGUAGES CXX)

find_package(stretto REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE stretto::stretto)
