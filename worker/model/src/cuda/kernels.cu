// The forward pass, but for its matrix products. A `Half` is a bf16 value, and a `Pair` is two of
// them, the first in the low bits. The KV layout is that of layout.rs.

typedef unsigned short Half;
typedef unsigned int Pair;

// These match kernels.rs.
#define THREADS 128
#define SAMPLING_THREADS 1024
#define MAX_HEAD_SIZE 256
#define HEADS_PER_PASS 8

// It is finite, so that it makes no NaN when it is subtracted from itself.
#define MINUS_INFINITY (-1e30f)

// One token of the step. A row that only pads a recorded graph has a negative position.
struct Row {
  int token;
  int position;
  // Where its sequence's blocks start in the tables.
  int table;
};

struct Draw {
  float temperature;
  float top_p;
  float min_p;
  float uniform;
  int top_k;
};

__device__ inline float low(Pair pair) { return __uint_as_float(pair << 16); }
__device__ inline float high(Pair pair) { return __uint_as_float(pair & 0xffff0000u); }

__device__ inline Half to_half(float value) {
  const unsigned bits = __float_as_uint(value);
  return (Half)((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

// Every thread of the block must call it, and each gets the result. The block has a multiple of 32
// threads.
template <bool MAXIMUM>
__device__ float reduce(float value) {
  __shared__ float values[SAMPLING_THREADS];
  __shared__ float parts[32];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < 32) {
    for (unsigned at = threadIdx.x + 32; at < blockDim.x; at += 32) {
      value = MAXIMUM ? fmaxf(value, values[at]) : value + values[at];
    }
    parts[threadIdx.x] = value;
  }
  __syncthreads();
  value = parts[0];
  for (int at = 1; at < 32; at++) value = MAXIMUM ? fmaxf(value, parts[at]) : value + parts[at];
  return value;
}

// One block per row. It also zeroes each KV block that a row begins, since attention multiplies
// unused slots by zero, and a partial block travels whole.
extern "C" __global__ void embed(const Row* rows, const int* tables, const Half* embedding,
                                 float* residual, Pair* cache, int hidden, int block_size,
                                 int block_pairs) {
  const Row row = rows[blockIdx.x];
  for (int at = blockIdx.y * blockDim.x + threadIdx.x; at < hidden; at += gridDim.y * blockDim.x) {
    residual[(size_t)blockIdx.x * hidden + at] = low(embedding[(size_t)row.token * hidden + at]);
  }
  if (row.position < 0 || row.position % block_size != 0) return;
  Pair* block = cache + (size_t)tables[row.table + row.position / block_size] * block_pairs;
  for (int at = blockIdx.y * blockDim.x + threadIdx.x; at < block_pairs;
       at += gridDim.y * blockDim.x)
    block[at] = 0;
}

// One block per output row. `picks`, if it is not null, names the input row of each.
extern "C" __global__ void rms_norm(const float* input, const int* picks, const float* weights,
                                    Half* output, int hidden, float epsilon) {
  input += (size_t)(picks ? picks[blockIdx.x] : (int)blockIdx.x) * hidden;
  float squares = 0;
  for (int at = threadIdx.x; at < hidden; at += blockDim.x) squares += input[at] * input[at];
  const float scale = 1.0f / sqrtf(reduce<false>(squares) / hidden + epsilon);
  for (int at = threadIdx.x; at < hidden; at += blockDim.x) {
    output[(size_t)blockIdx.x * hidden + at] = to_half(input[at] * scale * weights[at]);
  }
}

// The grid is rows by parts of a row, as for `gate`.
extern "C" __global__ void add_bias(float* values, const float* bias, int width) {
  const int at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at < width) values[(size_t)blockIdx.x * width + at] += bias[at];
}

// Each input row has its gates, and then their partners.
extern "C" __global__ void gate(const float* input, Half* output, int width) {
  const int at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= width) return;
  const float* row = input + (size_t)blockIdx.x * 2 * width;
  output[(size_t)blockIdx.x * width + at] =
      to_half(row[at] / (1.0f + expf(-row[at])) * row[width + at]);
}

// The grid is rows by heads: queries, keys, then values. Queries are rotated in place, and the
// others go to `layer`, which is the cache from this layer's first head on.
extern "C" __global__ void rotate_and_store(const Row* rows, const int* tables, float* qkv,
                                            Pair* layer, const float* frequencies,
                                            const float* query_norm, const float* key_norm,
                                            int heads, int kv_heads, int head_size,
                                            int padded_head_size, int block_size, int block_pairs,
                                            float rope_scale, float epsilon) {
  __shared__ float values[MAX_HEAD_SIZE];
  const Row row = rows[blockIdx.x];
  if (row.position < 0) return;
  const int head = blockIdx.y;
  const int half = head_size / 2;
  const int slot = row.position % block_size;
  const bool is_query = head < heads;
  const bool is_value = head >= heads + kv_heads;
  float* own = qkv + ((size_t)blockIdx.x * gridDim.y + head) * head_size;

  const float* norm = is_value ? nullptr : is_query ? query_norm : key_norm;
  float scale = 1;
  if (norm) {
    float squares = 0;
    for (int at = threadIdx.x; at < head_size; at += blockDim.x) squares += own[at] * own[at];
    scale = 1.0f / sqrtf(reduce<false>(squares) / head_size + epsilon);
  }
  for (int at = threadIdx.x; at < head_size; at += blockDim.x) {
    values[at] = norm ? own[at] * scale * norm[at] : own[at];
  }
  __syncthreads();

  const int key_pairs = half * block_size;
  const int head_pairs = key_pairs + block_size / 2 * padded_head_size;
  const size_t block = (size_t)tables[row.table + row.position / block_size] * block_pairs;
  Half* stored = (Half*)(layer + block + (is_query ? 0 : (head - heads) % kv_heads) * head_pairs);
  for (int at = threadIdx.x; at < head_size; at += blockDim.x) {
    if (is_value) {
      stored[2 * (key_pairs + slot / 2 * padded_head_size + at) + slot % 2] = to_half(values[at]);
      continue;
    }
    const float angle = row.position * frequencies[at % half];
    const float partner = at < half ? -values[at + half] : values[at - half];
    const Half rotated = to_half((values[at] * cosf(angle) + partner * sinf(angle)) * rope_scale);
    if (is_query) {
      own[at] = low(rotated);
    } else {
      stored[2 * (at / 2 * block_size + slot) + at % 2] = rotated;
    }
  }
}

// The grid is rows, by KV heads times passes over their query heads, by splits of the context. A
// block goes through its split a tile at a time: one thread per key for the scores, then one per
// dimension for the values. For each query head it leaves the unscaled sums, their peak score and
// their total weight, which `combine` finishes.
extern "C" __global__ void attend(const Row* rows, const int* tables, const float* qkv,
                                  const Pair* layer, float* partials, int heads, int kv_heads,
                                  int head_size, int padded_head_size, int block_size,
                                  int block_pairs, int window) {
  __shared__ float queries[HEADS_PER_PASS][MAX_HEAD_SIZE];
  __shared__ float weights[HEADS_PER_PASS][THREADS];
  __shared__ float peaks[HEADS_PER_PASS][16];
  __shared__ const Pair* value_rows[THREADS / 2];
  const Row row = rows[blockIdx.x];
  const int thread = threadIdx.x;
  const int group = heads / kv_heads;
  const int passes = gridDim.y / kv_heads;
  const int kv_head = blockIdx.y / passes;
  const int skipped = blockIdx.y % passes * HEADS_PER_PASS;
  const int first_head = kv_head * group + skipped;
  const int count = min(HEADS_PER_PASS, group - skipped);
  const int key_pairs = head_size / 2 * block_size;
  const int head_pairs = key_pairs + block_size / 2 * padded_head_size;

  const float* own = qkv + ((size_t)blockIdx.x * (heads + 2 * kv_heads) + first_head) * head_size;
  for (int at = thread; at < HEADS_PER_PASS * head_size; at += THREADS) {
    queries[at / head_size][at % head_size] = at < count * head_size ? own[at] : 0;
  }
  __syncthreads();

  const int first_visible = window > 0 ? max(0, row.position + 1 - window) : 0;
  const int origin = first_visible / 2 * 2;
  const int tiles = (row.position + 1 - origin + THREADS - 1) / THREADS;
  const int splits = gridDim.z;
  const int share = (tiles + splits - 1) / splits * THREADS;
  const int begin = origin + (int)blockIdx.z * share;
  const int end = min(begin + share, row.position + 1);
  const float scale = 1.0f / sqrtf((float)head_size);
  float peak[HEADS_PER_PASS];
  float total[HEADS_PER_PASS];
  float sums[MAX_HEAD_SIZE / THREADS][HEADS_PER_PASS] = {};
#pragma unroll
  for (int head = 0; head < HEADS_PER_PASS; head++) {
    peak[head] = MINUS_INFINITY;
    total[head] = 0;
  }

  for (int start = begin; start < end; start += THREADS) {
    const int position = start + thread;
    const bool is_visible = position >= first_visible && position < end;
    float scores[HEADS_PER_PASS] = {};
    if (position < end) {
      const Pair* keys = layer + (size_t)tables[row.table + position / block_size] * block_pairs +
                         kv_head * head_pairs;
      const int slot = position % block_size;
      if (thread % 2 == 0) value_rows[thread / 2] = keys + key_pairs + slot / 2 * padded_head_size;
#pragma unroll 8
      for (int pair = 0; pair < head_size / 2; pair++) {
        const Pair key = keys[pair * block_size + slot];
#pragma unroll
        for (int head = 0; head < HEADS_PER_PASS; head++) {
          scores[head] +=
              low(key) * queries[head][2 * pair] + high(key) * queries[head][2 * pair + 1];
        }
      }
    }
#pragma unroll
    for (int head = 0; head < HEADS_PER_PASS; head++) {
      weights[head][thread] = is_visible ? scores[head] * scale : MINUS_INFINITY;
    }
    __syncthreads();
    float part = MINUS_INFINITY;
    for (int at = thread % 16; at < THREADS; at += 16) part = fmaxf(part, weights[thread / 16][at]);
    peaks[thread / 16][thread % 16] = part;
    __syncthreads();
#pragma unroll
    for (int head = 0; head < HEADS_PER_PASS; head++) {
      float highest = peak[head];
      for (int at = 0; at < 16; at++) highest = fmaxf(highest, peaks[head][at]);
      const float shrink = expf(peak[head] - highest);
      const float weight = is_visible ? expf(scores[head] * scale - highest) : 0;
      weights[head][thread] = weight;
      peak[head] = highest;
      total[head] = total[head] * shrink + weight;
#pragma unroll
      for (int turn = 0; turn < MAX_HEAD_SIZE / THREADS; turn++) sums[turn][head] *= shrink;
    }
    __syncthreads();
    const int pairs = (min(THREADS, end - start) + 1) / 2;
#pragma unroll
    for (int turn = 0; turn < MAX_HEAD_SIZE / THREADS; turn++) {
      if (turn * THREADS + thread >= head_size) continue;
#pragma unroll 8
      for (int pair = 0; pair < pairs; pair++) {
        const Pair value = value_rows[pair][turn * THREADS + thread];
#pragma unroll
        for (int head = 0; head < HEADS_PER_PASS; head++) {
          sums[turn][head] +=
              low(value) * weights[head][2 * pair] + high(value) * weights[head][2 * pair + 1];
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int head = 0; head < HEADS_PER_PASS; head++) {
    if (head >= count) continue;
    const float weight = reduce<false>(total[head]);
    float* partial =
        partials +
        (((size_t)blockIdx.x * heads + first_head + head) * splits + blockIdx.z) * (head_size + 2);
#pragma unroll
    for (int turn = 0; turn < MAX_HEAD_SIZE / THREADS; turn++) {
      if (turn * THREADS + thread < head_size) partial[turn * THREADS + thread] = sums[turn][head];
    }
    if (thread == 0) {
      partial[head_size] = peak[head];
      partial[head_size + 1] = weight;
    }
  }
}

// The grid is rows by query heads.
extern "C" __global__ void combine(const float* partials, Half* output, int head_size, int splits) {
  const size_t head = (size_t)blockIdx.x * gridDim.y + blockIdx.y;
  const int stride = head_size + 2;
  partials += head * splits * stride;
  float peak = MINUS_INFINITY;
  for (int split = 0; split < splits; split++) {
    peak = fmaxf(peak, partials[split * stride + head_size]);
  }
  for (int at = threadIdx.x; at < head_size; at += blockDim.x) {
    float sum = 0;
    float total = 0;
    for (int split = 0; split < splits; split++) {
      const float* partial = partials + split * stride;
      const float shrink = expf(partial[head_size] - peak);
      sum += partial[at] * shrink;
      total += partial[head_size + 1] * shrink;
    }
    output[head * head_size + at] = to_half(total > 0 ? sum / total : 0);
  }
}

// This thread's share of the weights that reach `floor`: their sum, or how many there are.
__device__ float share_above(const float* weights, int vocab_size, float floor, bool counts) {
  float sum = 0;
  for (int at = threadIdx.x; at < vocab_size; at += blockDim.x) {
    sum += weights[at] < floor ? 0 : counts ? 1 : weights[at];
  }
  return sum;
}

// The highest floor, from `floor` on, that keeps at least `wanted`. Positive floats are ordered as
// their bits are.
__device__ float raise_floor(const float* weights, int vocab_size, float floor, float wanted,
                             bool counts) {
  unsigned lowest = __float_as_uint(floor);
  unsigned highest = __float_as_uint(1.0f);
  while (lowest < highest) {
    const unsigned middle = lowest + (highest - lowest + 1) / 2;
    if (reduce<false>(share_above(weights, vocab_size, __uint_as_float(middle), counts)) >=
        wanted) {
      lowest = middle;
    } else {
      highest = middle - 1;
    }
  }
  return __uint_as_float(lowest);
}

// One block per row of logits, which it overwrites. It applies the temperature, min_p, top_k and
// top_p in that order.
extern "C" __global__ void __launch_bounds__(SAMPLING_THREADS)
    sample(float* logits, const Draw* draws, int* tokens, int vocab_size) {
  __shared__ float shares[SAMPLING_THREADS];
  const Draw draw = draws[blockIdx.x];
  logits += (size_t)blockIdx.x * vocab_size;
  float own_peak = MINUS_INFINITY;
  int own_best = 0;
  for (int at = threadIdx.x; at < vocab_size; at += blockDim.x) {
    if (logits[at] > own_peak) {
      own_peak = logits[at];
      own_best = at;
    }
  }
  const float peak = reduce<true>(own_peak);
  // The lowest of the best tokens. A float holds any token's number exactly.
  const int best = (int)-reduce<true>(own_peak == peak ? -(float)own_best : MINUS_INFINITY);
  if (threadIdx.x == 0) tokens[blockIdx.x] = best;
  if (draw.temperature <= 0) return;

  for (int at = threadIdx.x; at < vocab_size; at += blockDim.x) {
    logits[at] = expf((logits[at] - peak) / draw.temperature);
  }
  float floor = draw.min_p;
  if (draw.top_k > 0) floor = raise_floor(logits, vocab_size, floor, (float)draw.top_k, true);
  if (draw.top_p < 1) {
    const float wanted = draw.top_p * reduce<false>(share_above(logits, vocab_size, floor, false));
    floor = raise_floor(logits, vocab_size, floor, wanted, false);
  }
  shares[threadIdx.x] = share_above(logits, vocab_size, floor, false);
  float mass = draw.uniform * reduce<false>(shares[threadIdx.x]);
  if (threadIdx.x != 0) return;
  // If rounding leaves some mass over, the best token stands.
  unsigned owner = 0;
  while (owner < blockDim.x && mass > shares[owner]) {
    mass -= shares[owner];
    owner++;
  }
  for (int at = owner; owner < blockDim.x && at < vocab_size; at += blockDim.x) {
    if (logits[at] < floor || logits[at] == 0) continue;
    tokens[blockIdx.x] = at;
    mass -= logits[at];
    if (mass <= 0) break;
  }
}
