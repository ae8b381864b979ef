#include "support/cuda_resources.h"

namespace kvffi::cuda {
namespace {

// create(gpu) returns the resource.
template <typename Create>
Resource Make(Status (*Api::*release)(void*), const Create& create) {
  const DLDevice device = UsableDevice().value_or(DLDevice{kDLCUDA, 0});
  return {create(Scope(device)), {release, device.device_id}};
}

template <typename... Arguments>
auto Calling(Status (*Api::*create)(void**, Arguments...), Arguments... arguments) {
  return [=](const Scope& gpu) {
    void* resource = nullptr;
    gpu.Check((gpu.api().*create)(&resource, arguments...));
    return resource;
  };
}

}  // namespace

void Release::operator()(void* resource) const noexcept {
  try {
    (Scope({kDLCUDA, device}).api().*release)(resource);
  } catch (...) {  // NOLINT(bugprone-empty-catch): CUDA has shut down already
  }
}

Resource NewEvent() { return Make(&Api::destroy_event, Calling(&Api::create_event)); }
Resource NewStream() { return Make(&Api::destroy_stream, Calling(&Api::create_stream)); }

Resource Allocate(Memory memory, int64_t bytes) {
  if (memory == Memory::kPinned) {
    return Make(&Api::free_pinned, Calling(&Api::allocate_pinned, static_cast<size_t>(bytes)));
  }
  return Make(&Api::free, [=](const Scope& gpu) { return gpu.Allocate(bytes); });
}

}  // namespace kvffi::cuda
