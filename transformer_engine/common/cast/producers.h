// What a fused cast makes of its input: a norm, an activation, or an activation's gradient.
//
// The cast loads a tile of the input as always, and a producer then rewrites it in place, a run of
// N values at a time. Each is built for one run of columns. For each row, `fetch` loads what else
// it needs, early enough to hide the latency, and the call takes that along with the run.
#pragma once

#include "cast/activation.h"
#include "norm/norm.h"

namespace te {

template <class T>
struct TypeTag {
  using type = T;
};

struct Producer {
  enum Kind { kNothing, kNorm, kActivation, kGradient } kind;
  bool vectorized;  // runs of 16 bytes are whole and aligned in everything below
  Norm norm;
  Activation activation;
  Matrix whole;     // the activation's input, of which a forward cast loads only the gate
  Matrix gradient;  // of its output
  int half;         // the columns of its output

  // The column of `whole` that goes with this one in a gated product.
  TE_HOST_DEVICE int partner_of(int col) const { return col < half ? col + half : col - half; }
  TE_HOST_DEVICE int output_of(int col) const { return col < half ? col : col - half; }
};

template <int N>
TE_HOST_DEVICE void multiply_by(float (&values)[N], const float (&factors)[N]) {
  TE_UNROLL
  for (int i = 0; i < N; ++i) values[i] *= factors[i];
}

// One run of columns of a matrix. It is loaded packed, which halves the registers that wait for it.
template <class T, int N>
struct Runs {
  using Run = Pack<uint32_t, (N * sizeof(T) + 3) / 4>;

  TE_HOST_DEVICE Runs(const Matrix& matrix, int col)
      : top(matrix.at<T>(0, col)), stride(matrix.row_stride) {}
  TE_HOST_DEVICE Run at(int row) const {
    if constexpr (N == 1) {
      return {{bits_of(widen(top[row * stride]))}};
    } else {
      return Run::load(top + row * stride);
    }
  }

  static TE_HOST_DEVICE void unpack(const Run& run, float (&values)[N]) {
    widen_words<std::conditional_t<N == 1, float, T>>(run, values);
  }

  const T* top;
  int64_t stride;
};

template <class T, int N>
struct ProduceNorm {
  static constexpr int kRun = N;

  TE_HOST_DEVICE ProduceNorm(const Producer& producer, int col) : norm(producer.norm) {
    norm.load_gains(col, gains);
    if (norm.beta.data) norm.beta.load(col, biases);
  }

  TE_HOST_DEVICE Norm::Row fetch(int row) const { return norm.row(row); }

  TE_HOST_DEVICE void operator()(const Norm::Row& row, float (&values)[N]) const {
    row.standardize(values);
    TE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = values[i] * gains[i] + biases[i];
  }

  const Norm& norm;
  float gains[N], biases[N] = {};
};

template <class T, int N>
struct ProduceActivation {
  static constexpr int kRun = N;
  using Run = typename Runs<T, N>::Run;

  TE_HOST_DEVICE ProduceActivation(const Producer& producer, int col)
      : activation(producer.activation), ups(producer.whole, producer.partner_of(col)) {}

  TE_HOST_DEVICE Run fetch(int row) const { return activation.gated ? ups.at(row) : Run{}; }

  TE_HOST_DEVICE void operator()(const Run& fetched, float (&values)[N]) const {
    activation.clamp_gate(values);
    activation.apply<false>(values);
    if (!activation.gated) return;
    float up[N];
    ups.unpack(fetched, up);
    activation.clamp_up(up);
    multiply_by(values, up);
  }

  const Activation& activation;
  Runs<T, N> ups;
};

template <class T, int N>
struct ProduceGradient {
  static constexpr int kRun = N;
  using Run = typename Runs<T, N>::Run;
  struct Fetched {
    Run dy, partner;
  };

  TE_HOST_DEVICE ProduceGradient(const Producer& producer, int col)
      : activation(producer.activation),
        gradients(producer.gradient, producer.output_of(col)),
        partners(producer.whole, producer.partner_of(col)),
        is_gate(col < producer.half) {}

  TE_HOST_DEVICE Fetched fetch(int row) const {
    return {gradients.at(row), activation.gated ? partners.at(row) : Run{}};
  }

  TE_HOST_DEVICE void operator()(const Fetched& fetched, float (&values)[N]) const {
    float dy[N];
    gradients.unpack(fetched.dy, dy);
    activation.stop_at_clamp(dy, values, is_gate);
    if (!is_gate) {
      partners.unpack(fetched.partner, values);
      activation.clamp_gate(values);
      activation.apply<false>(values);
    } else {
      activation.clamp_gate(values);
      activation.apply<true>(values);
      if (activation.gated) {
        float up[N];
        partners.unpack(fetched.partner, up);
        activation.clamp_up(up);
        multiply_by(values, up);
      }
    }
    multiply_by(values, dy);
  }

  const Activation& activation;
  Runs<T, N> gradients, partners;
  bool is_gate;
};

template <class T, int N, class Body>
TE_HOST_DEVICE void with_run_length(const Producer& producer, const Body& body) {
  if (producer.kind == Producer::kNorm) body(TypeTag<ProduceNorm<T, N>>{});
  if (producer.kind == Producer::kActivation) body(TypeTag<ProduceActivation<T, N>>{});
  if (producer.kind == Producer::kGradient) body(TypeTag<ProduceGradient<T, N>>{});
}

// Calls body(TypeTag<Produce>{}), unless there is nothing to produce.
template <class T, class Body>
TE_HOST_DEVICE void with_producer(const Producer& producer, const Body& body) {
  if (producer.vectorized) return with_run_length<T, 16 / sizeof(T)>(producer, body);
  with_run_length<T, 1>(producer, body);
}

template <class Produce, class Fetched, class T>
TE_HOST_DEVICE void produce_run(const Produce& produce, const Fetched& fetched, T* run) {
  float values[Produce::kRun];
  load_run(run, values);
  produce(fetched, values);
  store_run(run, values);
}

}  // namespace te
