#pragma once

// Each member of Nccl and of Driver, with its symbol.

#define STRETTO_NCCL_SYMBOLS(visit)             \
  visit(error_text, ncclGetErrorString);        \
  visit(unique_id, ncclGetUniqueId);            \
  visit(connect, ncclCommInitRank);             \
  visit(abort, ncclCommAbort);                  \
  visit(async_error, ncclCommGetAsyncError);    \
  visit(begin_group, ncclGroupStart);           \
  visit(end_group, ncclGroupEnd);               \
  visit(make_premul, ncclRedOpCreatePreMulSum); \
  visit(drop_premul, ncclRedOpDestroy);         \
  visit(all_reduce, ncclAllReduce);             \
  visit(reduce, ncclReduce);                    \
  visit(reduce_scatter, ncclReduceScatter);     \
  visit(broadcast, ncclBroadcast);              \
  visit(all_gather, ncclAllGather);             \
  visit(send, ncclSend);                        \
  visit(receive, ncclRecv)

#define STRETTO_DRIVER_SYMBOLS(visit)                          \
  visit(init, cuInit);                                         \
  visit(error_text, cuGetErrorString);                         \
  visit(get_device, cuDeviceGet);                              \
  visit(retain_context, cuDevicePrimaryCtxRetain);             \
  visit(push_context, cuCtxPushCurrent_v2);                    \
  visit(pop_context, cuCtxPopCurrent_v2);                      \
  visit(swap_capture_mode, cuThreadExchangeStreamCaptureMode); \
  visit(new_stream, cuStreamCreate);                           \
  visit(drop_stream, cuStreamDestroy_v2);                      \
  visit(capture_status, cuStreamGetCaptureInfo);               \
  visit(wait, cuStreamWaitEvent);                              \
  visit(synchronize, cuStreamSynchronize);                     \
  visit(synchronize_all, cuCtxSynchronize);                    \
  visit(new_event, cuEventCreate);                             \
  visit(drop_event, cuEventDestroy_v2);                        \
  visit(record, cuEventRecord);                                \
  visit(query, cuEventQuery);                                  \
  visit(allocate, cuMemAlloc_v2);                              \
  visit(fill, cuMemsetD8Async);                                \
  visit(allocate_host, cuMemHostAlloc);                        \
  visit(export_memory, cuIpcGetMemHandle);                     \
  visit(import_memory, cuIpcOpenMemHandle_v2);                 \
  visit(close_memory, cuIpcCloseMemHandle);                    \
  visit(load_module, cuModuleLoadData);                        \
  visit(find_kernel, cuModuleGetFunction);                     \
  visit(launch, cuLaunchKernel)
