// The cache from C++, with no Python and no TVM: only libtvm_ffi and libkvffi.
//
//   c++ -std=c++17 host.cc -o host $(tvm-ffi-config --cxxflags --ldflags --libs)
//   LD_LIBRARY_PATH=$(tvm-ffi-config --libdir) ./host "$(kvffi info --library)"
#include <dlfcn.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <array>
#include <iostream>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;

// Each method of kvffi.PagedKVCache is registered under its name, with the cache first.
ffi::Function Method(const std::string& name) {
  return ffi::Function::GetGlobalRequired("kvffi.cache." + name);
}

int main(int argc, char** argv) {
  if (argc != 2 || dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << (argc == 2 ? dlerror() : "usage: host PATH/libkvffi.so") << "\n";
    return 2;
  }
  const ffi::Any cache = Method("create")(ffi::Map<ffi::String, ffi::Any>{{"num_layers", 1},
                                                                          {"num_qo_heads", 1},
                                                                          {"num_kv_heads", 1},
                                                                          {"head_dim", 8},
                                                                          {"max_tokens", 64},
                                                                          {"dtype", "float32"}});

  // Two tokens with equal keys, whose values are all 1 and all 3.
  std::array<int64_t, 3> shape = {2, 1, 8};
  std::vector<float> zeros(16), values(8, 1), out(16);
  values.resize(16, 3);
  const auto tensor = [&](std::vector<float>& data) {
    return DLTensor{data.data(), {kDLCPU, 0}, 3, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
  };
  DLTensor qk = tensor(zeros), v = tensor(values), result = tensor(out);

  Method("add_sequence")(cache, 7, /*tokens=*/nullptr, /*salt=*/"");
  Method("begin_forward")(cache, ffi::Shape{7}, ffi::Shape{2}, /*tree=*/nullptr);
  Method("attention")(cache, /*layer=*/0, &qk, &qk, &v, /*scale=*/nullptr, &result);
  Method("end_forward")(cache);
  std::cout << "The second token attends to both: " << out[8] << "\n";

  try {
    Method("length")(cache, 8);
  } catch (const ffi::Error& error) {
    std::cout << error.kind() << ": " << error.message() << "\n";
  }
}
