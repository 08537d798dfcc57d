#pragma once

namespace stretto::adapter {

// PyTorch hands a backend copies of lazily conjugated or negated tensors, and does not copy results
// back, so a call on one is silently lost. From now on Stretto's groups get the tensors themselves.
// Other backends get copies, as before.
void accept_lazy_views();

}  // namespace stretto::adapter
