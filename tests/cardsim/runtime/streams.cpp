// The CUDA runtime's streams and events.
#include "machine.h"

using namespace cardsim;

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  LOCKED;
  card(current);
  *handle = (cudaStream_t)m.new_stream(current, priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  LOCKED;
  *priority = stream_of(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  LOCKED;
  host_waits(stream_of(handle).clock, stream_of(handle).busy_until, lock);
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  LOCKED;
  if (stream_of(handle).busy_until > now()) return cudaErrorNotReady;
  host_sees(stream_of(handle).clock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  Clock all;
  double until = 0;
  for (Stream* stream : m.streams) {
    if (stream->device != current) continue;
    merge(all, stream->clock);
    until = std::max(until, stream->busy_until);
  }
  host_waits(all, until, lock);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(handle, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  *handle = (cudaEvent_t) new Event{current};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete (Event*)handle;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t on) {
  LOCKED;
  Event& event = *(Event*)handle;
  Stream& stream = stream_of(on);
  if (event.device != stream.device) return fail(cudaErrorInvalidResourceHandle);
  merge(stream.clock, m.host);
  event.clock = stream.clock;
  event.time = std::max(now(), stream.busy_until);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t on, unsigned) {
  return cudaEventRecord(handle, on);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t on, cudaEvent_t handle, unsigned) {
  LOCKED;
  Stream& stream = stream_of(on);
  merge(stream.clock, ((Event*)handle)->clock);
  stream.busy_until = std::max(stream.busy_until, ((Event*)handle)->time);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  LOCKED;
  host_waits(((Event*)handle)->clock, ((Event*)handle)->time, lock);
  return cudaSuccess;
}

// The card is as late as it may be: an event has not happened until the host has waited for it, or polls in a loop.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  LOCKED;
  Event& event = *(Event*)handle;
  if (cardsim_dry()) return event.time > now() ? cudaErrorNotReady : cudaSuccess;
  event.polls = std::exchange(event.polled_at, m.enqueued) == m.enqueued ? event.polls + 1 : 0;
  if (event.polls > 50) host_sees(event.clock);
  bool done = std::ranges::all_of(event.clock, [&](auto entry) { return behind({entry.first, entry.second}, m.host); });
  return done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (cudaEventQuery(start) || cudaEventQuery(end)) return fail(cudaErrorNotReady);
  *milliseconds = 1e3 * (((Event*)end)->time - ((Event*)start)->time);
  return cudaSuccess;
}

}  // extern "C"
