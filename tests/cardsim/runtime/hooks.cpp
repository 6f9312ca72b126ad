// What cardsim.h offers to the kernels, with the model of their time, and the counters for Python.
#include "machine.h"

using namespace cardsim;

extern "C" {

void cardsim_set_call(Call* call) { open_call = call; }

void cardsim_launch(void* stream) { launch(stream); }

// Places a call's work after all that the host has seen by now, without counting another launch.
void cardsim_launch_again(const Call* call) {
  LOCKED;
  enqueue(*static_cast<Stream*>(call->stream), "");
}

bool cardsim_dry() {
  static bool dry = getenv("CARDSIM_DRY");
  return dry && machine().counters->launches > kLaunchesBeforeDry;
}

void cardsim_spend(const Call* call, double bytes, double flops, bool half, bool attention) {
  LOCKED;
  Card& here = m.cards[call->device];
  double rate = here.flop_rate / (half ? 1 : here.major >= 8 ? 2 : 4);
  bool is_geforce = here.major == 12 || (here.major < 9 && here.minor > 0);
  if (call->fp16_sums && is_geforce) rate *= kFp16SumsGain;
  if (attention) rate = std::min(0.4 * rate, kFastestAttention);
  double seconds = std::max({bytes / here.memory_rate, flops / rate, call->launches * kLaunchSeconds});
  m.counters->bytes += bytes;
  m.counters->flops += flops;
  m.counters->busy_seconds += seconds;
  occupy(*static_cast<Stream*>(call->stream), seconds);
}

void cardsim_access(const Call* call, const void* start, size_t bytes, bool write, const char* what) {
  LOCKED;
  touch(*static_cast<Stream*>(call->stream), start, bytes, write, what);
}

void cardsim_counters(void* out) {
  LOCKED;
  memcpy(out, m.counters, sizeof(Counters));
}

}  // extern "C"
