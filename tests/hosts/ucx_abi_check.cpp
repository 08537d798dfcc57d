// It compiles only if our declarations of UCX fit its own header.

#include <ucp/api/ucp.h>

#include <cstddef>

#include "transport/ucx/ucp.h"

namespace {

using namespace stretto::detail::ucp;

// NOLINTBEGIN(bugprone-sizeof-expression, bugprone-macro-parentheses)
template <class A, class B>
constexpr bool kSameSize = sizeof(A) == sizeof(B);
template <>
constexpr bool kSameSize<void, void> = true;

template <class Ours, class... OurArguments, class Theirs, class... TheirArguments>
constexpr bool fits(Ours (* /*ours*/)(OurArguments...), Theirs (* /*theirs*/)(TheirArguments...)) {
  return kSameSize<Ours, Theirs> && (kSameSize<OurArguments, TheirArguments> && ...);
}

#define STRETTO_FITS_UCP(name) static_assert(fits(Api{}.name, ucp_##name));
STRETTO_UCP_FUNCTIONS(STRETTO_FITS_UCP)

#define STRETTO_SAME_FIELD(Ours, ours, Theirs, theirs)              \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours{}.ours) == sizeof(Theirs{}.theirs))

STRETTO_SAME_FIELD(ContextParams, features, ucp_params_t, features);
STRETTO_SAME_FIELD(WorkerParams, thread_mode, ucp_worker_params_t, thread_mode);
STRETTO_SAME_FIELD(EndpointParams, address, ucp_ep_params_t, address);
STRETTO_SAME_FIELD(EndpointParams, err_mode, ucp_ep_params_t, err_mode);
STRETTO_SAME_FIELD(EndpointParams, on_error, ucp_ep_params_t, err_handler.cb);
STRETTO_SAME_FIELD(EndpointParams, argument, ucp_ep_params_t, err_handler.arg);
STRETTO_SAME_FIELD(Arrival, recv_attr, ucp_am_recv_param_t, recv_attr);
STRETTO_SAME_FIELD(HandlerParams, id, ucp_am_handler_param_t, id);
STRETTO_SAME_FIELD(HandlerParams, flags, ucp_am_handler_param_t, flags);
STRETTO_SAME_FIELD(HandlerParams, handler, ucp_am_handler_param_t, cb);
STRETTO_SAME_FIELD(HandlerParams, argument, ucp_am_handler_param_t, arg);
STRETTO_SAME_FIELD(RequestParams, flags, ucp_request_param_t, flags);
STRETTO_SAME_FIELD(RequestParams, callback, ucp_request_param_t, cb);
STRETTO_SAME_FIELD(RequestParams, user_data, ucp_request_param_t, user_data);
// NOLINTEND(bugprone-sizeof-expression, bugprone-macro-parentheses)

static_assert(fits(EndpointParams{}.on_error, ucp_err_handler_cb_t{}));
static_assert(fits(HandlerParams{}.handler, ucp_am_recv_callback_t{}));
static_assert(fits(decltype(RequestParams::Callback::sent){}, ucp_send_nbx_callback_t{}));
static_assert(fits(decltype(RequestParams::Callback::received){},
                   ucp_am_recv_data_nbx_callback_t{}));

static_assert(static_cast<int>(Status::kOk) == UCS_OK);
static_assert(static_cast<int>(Status::kLastError) == UCS_ERR_LAST);
static_assert(ContextParams{}.field_mask == UCP_PARAM_FIELD_FEATURES);
static_assert(ContextParams{}.features == (UCP_FEATURE_AM | UCP_FEATURE_WAKEUP));
static_assert(WorkerParams{}.field_mask == UCP_WORKER_PARAM_FIELD_THREAD_MODE);
static_assert(WorkerParams{}.thread_mode == UCS_THREAD_MODE_SERIALIZED);
static_assert(EndpointParams{}.field_mask ==
              (UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
               UCP_EP_PARAM_FIELD_ERR_HANDLER));
static_assert(EndpointParams{}.err_mode == UCP_ERR_HANDLING_MODE_PEER);
static_assert(Arrival::kRendezvous == UCP_AM_RECV_ATTR_FLAG_RNDV);
static_assert(HandlerParams{}.field_mask ==
              (UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
               UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG));
static_assert(HandlerParams{}.flags == UCP_AM_FLAG_WHOLE_MSG);
static_assert(RequestParams::kHasCallback ==
              (UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA));
static_assert(RequestParams::kHasFlags == UCP_OP_ATTR_FIELD_FLAGS);
static_assert(RequestParams::kOnlyAtOnce == UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
static_assert(RequestParams::kForceClose == UCP_EP_CLOSE_FLAG_FORCE);

}  // namespace
