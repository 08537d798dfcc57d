#include "watch/protocol.h"

#include "base/text.h"

namespace stretto::detail::watch {

std::string ChannelInfo::label() const {
  return cat("group ", quote(name), device.empty() ? "" : " on " + device);
}

std::string CallView::where(const ChannelInfo& info) const {
  if (shown_number == 0) return info.label();
  return cat(info.label(), is_transfer(signature.op) ? ", point-to-point call " : ", call ",
             shown_number);
}

}  // namespace stretto::detail::watch
