// Streams and events. A stream's work waits in a queue until something needs it done.
#include <deque>
#include <map>

#include "emulator.h"

namespace emulator {
namespace {

struct Queue {
  std::deque<std::function<void()>> work;
  uint64_t num_done = 0;

  uint64_t end() const { return num_done + work.size(); }

  void RunUntil(uint64_t position) {
    for (; num_done < position; ++num_done) {
      work.front()();
      work.pop_front();
    }
  }
};

// Any number names a stream, so that the tests can make theirs up.
auto& queues = *new std::map<std::pair<cudaStream_t, int>, Queue>;
auto& stream_devices = *new std::map<cudaStream_t, int>;

Queue& QueueOf(cudaStream_t stream) {
  const auto made = stream_devices.find(stream);
  if (made != stream_devices.end() && made->second != current_device) {
    Die("a stream was used on another GPU, or after it was destroyed");
  }
  return queues[{stream, current_device}];
}

void Finish(Queue& queue, uint64_t position) {
  if (queue.num_done >= position) return;
  ExposeDeviceMemory(true);
  queue.RunUntil(position);
  ExposeDeviceMemory(false);
}

}  // namespace

cudaError_t Enqueue(cudaStream_t stream, std::function<void()> work) {
  QueueOf(stream).work.push_back(std::move(work));
  return cudaSuccess;
}

void Drain(cudaStream_t stream) { Finish(QueueOf(stream), QueueOf(stream).end()); }

void DrainAll() {
  for (auto& [stream, queue] : queues) Finish(queue, queue.end());
}

}  // namespace emulator

using namespace emulator;

struct EmulatedEvent {
  int device;
  Queue* queue = nullptr;  // until it is recorded
  uint64_t position = 0;
};

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const auto lock = Enter();
  *stream = reinterpret_cast<cudaStream_t>(1000000 + stream_devices.size());
  stream_devices[*stream] = current_device;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto lock = Enter();
  stream_devices.at(stream) = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = Enter("wait", stream);
  Drain(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = Enter();
  if (event->queue == nullptr) return cudaSuccess;
  return Enqueue(stream, [recorded = *event] { recorded.queue->RunUntil(recorded.position); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new EmulatedEvent{current_device};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = Enter();
  if (event->device != current_device) return cudaErrorInvalidResourceHandle;
  event->queue = &QueueOf(stream);
  event->position = event->queue->end();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = Enter();
  return event->queue != nullptr && event->queue->num_done < event->position ? cudaErrorNotReady
                                                                             : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = Enter("wait");
  if (event->queue != nullptr) Finish(*event->queue, event->position);
  return cudaSuccess;
}
