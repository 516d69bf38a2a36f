// Rotary embeddings against FP64, on buffers of the exact size.
#include <transformer_engine/rotary.h>

#include "tensors.h"

namespace {

constexpr int kBatch = 3, kLength = 7, kGroups = 2, kHeads = 3;

// Turns all but the last head of each group into a dense output, with one table for the batch.
struct Case {
  int head_dim, width, interleaved, transposed;

  std::vector<float> input() const {
    return gaussian(kBatch * kLength * kGroups * (kHeads + 1) * head_dim - head_dim, 1);
  }
  std::vector<float> table(unsigned seed) const { return gaussian(kLength * width, seed); }

  template <class T>
  std::vector<T> run(int device, NVTEDType dtype) const {
    const Buffer x = narrowed<T>(device, input()), cos(device, table(2)), sin(device, table(3));
    const Buffer y(device, sizeof(T) * kBatch * kLength * kGroups * kHeads * head_dim);
    const auto heads_of = [&](const Buffer& buffer, int heads) {
      const int group = heads * head_dim, token = kGroups * group;
      return NVTEHeads{buffer.data(), {kLength * token, token, group, head_dim}};
    };
    const NVTEHeads from = heads_of(x, kHeads + 1), to = heads_of(y, kHeads);
    const NVTERotation rotation{device,
                                dtype,
                                {kBatch, kLength, kGroups, kHeads},
                                head_dim,
                                width,
                                interleaved,
                                transposed,
                                static_cast<float*>(cos.data()),
                                static_cast<float*>(sin.data()),
                                {0, width}};
    EXPECT_OK(nvte_rotate(&rotation, &from, &to, nullptr));
    return y.read<T>();
  }

  std::vector<double> exact() const {
    const std::vector<float> x = input(), cos = table(2), sin = table(3);
    std::vector<double> y;
    for (int head = 0; head < kBatch * kLength * kGroups * kHeads; ++head) {
      const float* features = &x[(head + head / kHeads) * head_dim];
      const int row = head / (kGroups * kHeads) % kLength * width;
      for (int i = 0; i < width; ++i) {
        const int j = interleaved ? i ^ 1 : (i + width / 2) % width;
        const double across = transposed ? -sin[row + j] : sin[row + i];
        y.push_back(double{features[i]} * cos[row + i] + (i < j ? -1 : 1) * features[j] * across);
      }
      y.insert(y.end(), features + width, features + head_dim);
    }
    return y;
  }
};

std::vector<Case> cases() {
  std::vector<Case> all;
  for (const auto& [head_dim, width] : {std::pair{128, 128}, {80, 32}, {6, 4}, {32, 8}, {16, 0}}) {
    for (int flags = 0; flags < 4; ++flags) all.push_back({head_dim, width, flags & 1, flags >> 1});
  }
  return all;
}

TEST(Rotary, TheHostMatchesDoubles) {
  for (const Case& c : cases()) {
    EXPECT_LT(relative_error(c.run<float>(kNVTEHost, kNVTEFloat32), c.exact()), 0x1p-23);
  }
}

template <class T>
void expect_the_hosts_bits(const Case& c, NVTEDType dtype) {
  const std::vector<T> expected = c.run<T>(kNVTEHost, dtype);
  for (int repeat = 0; repeat < 3; ++repeat) {
    EXPECT_EQ(std::memcmp(c.run<T>(0, dtype).data(), expected.data(), sizeof(T) * expected.size()),
              0);
  }
}

TEST(Rotary, TheGpuGivesTheHostsBits) {
  if (nvte_device_count() == 0) GTEST_SKIP() << "needs a GPU";
  for (const Case& c : cases()) {
    expect_the_hosts_bits<float>(c, kNVTEFloat32);
    expect_the_hosts_bits<te::BF16>(c, kNVTEBFloat16);
    expect_the_hosts_bits<te::F16>(c, kNVTEFloat16);
  }
}

TEST(Rotary, RefusalsNameTheArgument) {
  float values[4] = {};
  const NVTEHeads heads{values, {}};
  const NVTERotation good{kNVTEHost, kNVTEFloat32, {1, 1, 1, 1}, 4, 4, 0, 0, values, values, {}};
  const auto with = [&](const auto& change) {
    NVTERotation rotation = good;
    change(rotation);
    return nvte_rotate(&rotation, &heads, &heads, nullptr);
  };
  expect_failure(with([](auto& r) { r.width = 6; }), "rotation.width is 6");
  expect_failure(with([](auto& r) { r.head_dim = 5; }), "rotation.head_dim is 5");
  expect_failure(with([](auto& r) { r.sizes[2] = -1; }), "rotation.sizes");
  expect_failure(with([](auto& r) { r.sizes[0] = r.sizes[1] = 1 << 20; }), "rotation.sizes");
  expect_failure(with([](auto& r) { r.sin = nullptr; }), "rotation.sin is NULL");
  expect_failure(with([](auto& r) { r.dtype = kNVTEByte; }), "rotation");
  expect_failure(nvte_rotate(&good, nullptr, &heads, nullptr), "input is NULL");
}

}  // namespace
