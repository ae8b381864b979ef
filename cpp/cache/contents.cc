#include "cache/contents.h"

#include <tvm/ffi/container/tuple.h>

#include "cache/functions.h"
#include "support/device.h"
#include "support/registry.h"

namespace kvffi {
namespace {

void CheckContents(const CacheConfig& config, const TensorArg& rows, int64_t tokens, int64_t dim) {
  rows.On(config.device).Type(config.dtype);
  rows.Shape({config.num_layers, tokens, config.num_kv_heads, dim}).ContiguousRows();
}

ffi::Tuple<ffi::Tensor, ffi::Tensor> Read(Cache cache, int64_t id, int64_t begin,
                                          ffi::Optional<int64_t> given_end) {
  const Lease lease(cache->state(), id, Lease::kInspect);
  const CacheConfig& config = lease.config();
  const int64_t end = CheckTokenRange(lease, begin, AsOptional(given_end));
  const auto read = [&](Side side, int64_t dim) {
    ffi::Tensor rows = EmptyTensorOn({config.num_layers, end - begin, config.num_kv_heads, dim},
                                     ToDLDataType(config.dtype), config.device);
    ReadContents(lease, begin, end, side, {"the result", rows});
    WaitFor(config.device);  // no argument has told which stream the caller will use
    return rows;
  };
  return ffi::Tuple<ffi::Tensor, ffi::Tensor>(read(Side::kKey, config.head_dim),
                                              read(Side::kValue, config.v_dim()));
}

}  // namespace

int64_t CheckTokenRange(const Lease& lease, int64_t begin, std::optional<int64_t> end) {
  const int64_t length = lease.sequence().length;
  CheckRange("start", begin, 0, CheckRange("end", end.value_or(length), 0, length));
  return end.value_or(length);
}

void ReadContents(const Lease& lease, int64_t begin, int64_t end, Side side,
                  const TensorArg& target) {
  const CacheConfig& config = lease.config();
  CheckContents(config, target, end - begin, side == Side::kKey ? config.head_dim : config.v_dim());
  target.Writable();
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    lease.backend().Read(lease.Tokens(layer, begin, end), side, HeadRows::OfLayer(target, layer));
  }
}

void WriteContents(CacheState& cache, SeqId id, const TensorArg& k,
                   const std::optional<TensorArg>& v) {
  const CacheConfig& config = cache.config;
  CheckContents(config, k, kAnySize, config.head_dim);
  if (!v && !config.latent()) Fail(Error::kType, "v must be a tensor, but is None");
  const TensorArg& values = v && !config.latent() ? *v : k;
  CheckContents(config, values, k.size(1), config.head_dim);
  Lease lease(cache, id, Lease::kIdle);
  const int64_t begin = lease.sequence().length;
  lease.Grow(k.size(1));
  for (int64_t layer = 0; layer < config.num_layers; ++layer) {
    for (const Side side : config.stored_sides()) {
      lease.backend().Write(lease.Tokens(layer, begin, begin + k.size(1)), side,
                            HeadRows::OfLayer(side == Side::kKey ? k : values, layer));
    }
  }
  lease.Keep();
}

TVM_FFI_STATIC_INIT_BLOCK() {
  GlobalDef()
      .def("kvffi.cache.read", Read)
      .def("kvffi.cache.write", [](Cache cache, int64_t id, ffi::TensorView k, MaybeTensor v) {
        WriteContents(cache->state(), id, {"k", k}, OptionalArg("v", v));
      });
}

}  // namespace kvffi
