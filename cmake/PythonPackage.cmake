# The package holds the compiled core, and the source of the PyTorch adapter. That is compiled later:
# by tools/build_wheel.py for the newest releases, or else against the user's own PyTorch.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
set(CMAKE_INSTALL_MESSAGE NEVER)  # Its lines would name only a temporary folder.

file(GLOB_RECURSE bindings CONFIGURE_DEPENDS src/python/*.cpp)
pybind11_add_module(_core NO_EXTRAS ${bindings})
set_target_properties(_core PROPERTIES UNITY_BUILD ON)
target_compile_options(_core PRIVATE -O1)
target_include_directories(_core PRIVATE src)
target_compile_definitions(_core PRIVATE STRETTO_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE stretto)
# The second is a conda environment's lib folder. If the system's older C++ library were loaded in
# place of the one there, PyTorch could not be imported afterwards.
set_target_properties(_core stretto PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../../..")
install(TARGETS stretto _core LIBRARY DESTINATION stretto)

install(DIRECTORY include/stretto src/torch DESTINATION stretto/_source)
foreach(
  header
  base/clock.h base/dtype.h base/errors.h base/numbers.h base/settings.h base/stopwatch.h
  base/system.h base/text.h bootstrap/group_spec.h call/call.h call/check.h call/site.h
  call/streams.h comm/communicator.h comm/process.h cuda/all_reduce_kernel.h cuda/device.h
  cuda/region.h group/failure.h record/annotation.h sched/exit_hook.h sched/language_hooks.h
  sched/state_machine.h sched/task.h sched/task_queue.h shm/doorbell.h shm/liveness.h
  status/thread_state.h transport/net/parents_sockets.h transport/net/two_sided.h
  watch/announcement.h watch/call_log.h watch/protocol.h watch/watcher.h)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES src/${header} DESTINATION stretto/_source/${folder})
endforeach()
