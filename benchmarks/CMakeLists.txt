# The peers' programs are built by contenders.py, where the peers can be installed.
add_library(bench_driver OBJECT native/driver.cpp)

add_executable(bench_stretto native/with_stretto.cpp)
target_link_libraries(bench_stretto PRIVATE bench_driver stretto)

add_executable(bench_limits native/with_limits.cpp)
target_link_libraries(bench_limits PRIVATE bench_driver)

add_executable(bench_scaling scaling.cpp)
target_link_libraries(bench_scaling PRIVATE test_support stretto_core)

add_executable(bench_many_hosts many_hosts.cpp)
target_link_libraries(bench_many_hosts PRIVATE test_support stretto_core)

add_executable(bench_recording recording.cpp)
target_link_libraries(bench_recording PRIVATE stretto)
