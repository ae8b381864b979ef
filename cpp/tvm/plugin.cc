// What kvffi adds to a process in which TVM has loaded, and what it tells about itself.
#include <tvm/ffi/container/map.h>

#include <exception>
#include <mutex>
#include <thread>

#include "backend/cpu/dispatch.h"
#include "snapshot/snapshot.h"
#include "support/cores.h"
#include "support/cuda.h"
#include "support/options.h"
#include "support/registry.h"
#include "support/tensor.h"
#include "support/threads.h"
#include "transfer/request_cache.h"
#include "tvm/hooks.h"
#include "tvm/libraries.h"
#include "tvm/pairing.h"

namespace kvffi {
namespace {

// TVM aborts if it finds one of its names taken, so this cannot run when the library loads.
void RegisterWithTvm() {
  if (!ffi::Function::GetGlobal("vm.builtin.kv_state_clear")) {
    Fail(Error::kRuntime, "TVM's runtime is not loaded; load it (`import tvm`) first");
  }
  static std::once_flag once;
  std::call_once(once, [] {
    WatchTvmThreadPool();
    HookTvmCacheFunctions();
    HookRnnStateFunctions();
    WatchLibraries();
    for (const char* name :
         {"allocate_kv_cache", "reshape_and_cache", "reconstruct_from_cache", "copy_blocks",
          "single_query_cached_kv_attention", "single_query_cached_kv_attention_v1",
          "single_query_cached_kv_attention_v2"}) {
      const std::string theirs = Concat("tvm.contrib.vllm.", name);
      if (ffi::Function::GetGlobal(theirs)) continue;
      ffi::Function::SetGlobal(theirs,
                               ffi::Function::GetGlobalRequired(Concat("kvffi.vllm.", name)));
    }
  });
}

// Python is about to end. Before 3.14 it kills a daemon thread that then returns from a call, by an
// unwinding that the FFI's frames turn into std::terminate. Such a thread is parked instead, as
// later versions of Python do.
void BeforePythonExits() {
  RequestCache::StopExpiring();  // it lets go of Python's arrays on a thread of its own
  static const std::thread::id exiting = std::this_thread::get_id();
  static const std::terminate_handler earlier = std::set_terminate([] {
    while (!std::current_exception() && std::this_thread::get_id() != exiting) {
      std::this_thread::sleep_for(std::chrono::hours(1));
    }
    earlier();
  });
}

ffi::Map<ffi::String, ffi::String> BuildInfo() {
  std::string usable;
  for (const Kernels* kernels : UsableKernels()) {
    usable += Concat(usable.empty() ? "" : " ", kernels->name);
  }
  ffi::Map<ffi::String, ffi::String> facts = {{"isa", ActiveKernels().name},
                                              {"usable_isas", usable},
                                              {"threads", std::to_string(NumThreads())},
                                              {"cuda", cuda::Summary()}};
  int index = 0;
  for (const std::string& gpu : cuda::DescribeGpus()) facts.Set(Concat("cuda:", index++), gpu);
  return facts;
}

// Those that Python must agree with.
OptionMap Constants() {
  return {{"kMaxDim", kMaxDim},
          {"kMaxLayers", kMaxLayers},
          {"kMaxTokens", kMaxTokens},
          {"kMaxHeaderBytes", kMaxHeaderBytes},
          {"kLeastPromptStep", kLeastPromptStep},
          {"kNoLimit", kNoLimit},
          {"kStatesLayer", kStatesLayer},
          {"rotated::kTokens", rotated::kTokens},
          {"rotated::kTailTokens", rotated::kTailTokens}};
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi.register_with_tvm", RegisterWithTvm)
      .def("kvffi.build_info", BuildInfo)
      .def("kvffi._constants", Constants)
      .def("kvffi._borrow_torch_threads", BorrowTorchThreads)
      .def("kvffi._usable_cores", UsableCores)
      .def("kvffi._before_python_exits", BeforePythonExits)
      .def("kvffi._choose_isa", [](const std::string& name) { ChooseKernels(name); });
}

}  // namespace kvffi
