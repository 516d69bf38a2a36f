// The part of XLA's foreign function interface that the handlers use. Its layout is the same in
// every API version 0.x so far; tests/jax holds it against the header of the installed jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>

namespace te::xla {

constexpr int kApiMajor = 0;

enum ErrorCode : int { kInvalidArgument = 3, kUnimplemented = 12, kInternal = 13 };
constexpr int kMetadataExtension = 1;
constexpr uint32_t kCommandBufferCompatible = 1;

struct Error;
struct Context;

struct Extension {
  size_t size;
  int type;
  Extension* next;
};

// What every other struct starts with.
struct Header {
  size_t size;
  Extension* extension;
};

struct Version {
  Header header;
  int major, minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataExtension {
  Extension extension;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  int dtype;
  void* data;
};

struct Buffers {
  Header header;
  int64_t count;
  int* types;
  Buffer** at;
};

struct ArrayAttribute {
  int dtype;
  size_t count;
  void* data;
};

struct Attributes {
  Header header;
  int64_t count;
  int* types;
  void** names;
  void** at;
};

struct NewError {
  Header header;
  const char* message;
  ErrorCode code;
};

template <class T>
struct Query {
  Header header;
  Context* context;
  T answer;
};

struct Api {
  Header header;
  Version version;
  void* internal;
  Error* (*create_error)(NewError*);
  void* unused_after_errors[3];
  Error* (*get_stream)(Query<void*>*);
  void* unused_after_streams[12];
  Error* (*get_device)(Query<int32_t>*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
};

}  // namespace te::xla
