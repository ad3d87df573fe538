// Gathers and scatters many spans in one launch. Either side may be pinned host memory.

struct Span {
  const char* source;
  char* target;
  unsigned long long bytes;
};

struct alignas(16) Wide {
  unsigned long long halves[2];
};

extern "C" __global__ void copy_spans(const Span* spans, int count) {
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    const Span span = spans[index];
    const bool is_aligned =
        ((unsigned long long)span.source | (unsigned long long)span.target) % sizeof(Wide) == 0;
    const unsigned wides = is_aligned ? span.bytes / sizeof(Wide) : 0;
    for (unsigned at = threadIdx.x; at < wides; at += blockDim.x) {
      ((Wide*)span.target)[at] = ((const Wide*)span.source)[at];
    }
    for (unsigned at = wides * sizeof(Wide) + threadIdx.x; at < span.bytes; at += blockDim.x) {
      span.target[at] = span.source[at];
    }
  }
}
