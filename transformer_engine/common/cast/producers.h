// What a fused cast makes of its input: a norm, an activation, or an activation's gradient.
//
// The cast loads a tile of the input as always, and a producer then rewrites it in place, a run of
// N values at a time. Each is built for one run of columns and called for many rows.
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

template <class T, int N>
struct ProduceNorm {
  static constexpr int kRun = N;

  TE_HOST_DEVICE ProduceNorm(const Producer& producer, int col) : norm(producer.norm) {
    norm.load_gains(col, gains);
    if (norm.beta.data) norm.beta.load(col, biases);
  }

  TE_HOST_DEVICE void operator()(int row, float (&values)[N]) const {
    norm.standardize(row, values);
    TE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = values[i] * gains[i] + biases[i];
  }

  const Norm& norm;
  float gains[N], biases[N] = {};
};

template <class T, int N>
struct ProduceActivation {
  static constexpr int kRun = N;

  TE_HOST_DEVICE void operator()(int row, float (&values)[N]) const {
    const Activation& activation = producer.activation;
    float up[N] = {};
    if (activation.gated) load_run(producer.whole.at<T>(row, col + producer.half), up);
    activation.apply_to_gate<false>(values);
    if (!activation.gated) return;
    activation.apply_to_up<false>(up);
    multiply_by(values, up);
  }

  const Producer& producer;
  int col;
};

template <class T, int N>
struct ProduceGradient {
  static constexpr int kRun = N;

  TE_HOST_DEVICE void operator()(int row, float (&values)[N]) const {
    const Activation& activation = producer.activation;
    float dy[N], partner[N] = {};
    load_run(producer.gradient.at<T>(row, producer.output_of(col)), dy);
    if (activation.gated) load_run(producer.whole.at<T>(row, producer.partner_of(col)), partner);
    if (col < producer.half) {
      activation.apply_to_gate<true>(values);
      if (activation.gated) activation.apply_to_up<false>(partner);
    } else {
      activation.apply_to_up<true>(values);
      activation.apply_to_gate<false>(partner);
    }
    multiply_by(values, dy);
    if (activation.gated) multiply_by(values, partner);
  }

  const Producer& producer;
  int col;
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

template <class Produce, class T>
TE_HOST_DEVICE void produce_run(const Produce& produce, int row, T* run) {
  float values[Produce::kRun];
  load_run(run, values);
  produce(row, values);
  store_run(run, values);
}

}  // namespace te
