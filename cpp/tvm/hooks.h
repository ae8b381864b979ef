// Lets TVM's vm.builtin.* cache functions accept a PagedKVCache.
#pragma once

namespace kvffi {

// Replaces each with one that serves our cache and forwards anything else to the original. What
// serves `vm.builtin.X` is the function registered as `kvffi._builtin.X`.
void HookTvmCacheFunctions();

}  // namespace kvffi
