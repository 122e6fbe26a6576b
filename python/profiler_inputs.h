#pragma once

namespace shardrun {

/// With each operand's shape, PyTorch's profiler reads its address, and for an evicted parameter that throws.
/// While this is on, the profiler sees stand-ins that have the parameters' shapes and no storage. Operators
/// still get the parameters. Turn it on before the profiler if that is to watch all threads.
void show_profiler_stand_ins(bool on);

}  // namespace shardrun
