#include "support/cuda_resources.h"

namespace kvffi::cuda {
namespace {

DLDevice CurrentGpu() { return UsableDevice().value_or(DLDevice{kDLCUDA, 0}); }

template <typename... Arguments>
Resource Make(Status (*Api::*create)(void**, Arguments...), Status (*Api::*release)(void*),
              Arguments... arguments) {
  const DLDevice device = CurrentGpu();
  const Scope gpu(device);
  void* resource = nullptr;
  gpu.Check((gpu.api().*create)(&resource, arguments...));
  return {resource, {release, device.device_id}};
}

}  // namespace

void Release::operator()(void* resource) const noexcept {
  try {
    (Scope({kDLCUDA, device}).api().*release)(resource);
  } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA has shut down already
  }
}

Resource NewEvent() { return Make(&Api::create_event, &Api::destroy_event); }
Resource NewStream() { return Make(&Api::create_stream, &Api::destroy_stream); }

Resource Allocate(Memory memory, int64_t bytes) {
  if (memory == Memory::kPinned) {
    return Make(&Api::allocate_pinned, &Api::free_pinned, static_cast<size_t>(bytes));
  }
  const DLDevice device = CurrentGpu();
  return {Scope(device).Allocate(bytes), {&Api::free, device.device_id}};
}

}  // namespace kvffi::cuda
