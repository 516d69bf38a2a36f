// Compiles only if csrc/xla.h agrees with the header that jaxlib ships.
#include "xla.h"
#include "xla/ffi/api/c_api.h"

using namespace te::xla;

#define SAME(Ours, field, Theirs, their_field)                           \
  static_assert(offsetof(Ours, field) == offsetof(Theirs, their_field)); \
  static_assert(sizeof(Ours::field) == sizeof(Theirs::their_field))

static_assert(kApiMajor == XLA_FFI_API_MAJOR);
static_assert(int(kInvalidArgument) == XLA_FFI_Error_Code_INVALID_ARGUMENT);
static_assert(int(kUnimplemented) == XLA_FFI_Error_Code_UNIMPLEMENTED);
static_assert(int(kInternal) == XLA_FFI_Error_Code_INTERNAL);
static_assert(kMetadataExtension == XLA_FFI_Extension_Metadata);
static_assert(kCommandBufferCompatible == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE);

using TheirExtension = decltype(XLA_FFI_Metadata_Extension::extension_base);
SAME(Extension, type, TheirExtension, type);
SAME(Header, extension, XLA_FFI_CallFrame, extension_start);
SAME(Version, major, XLA_FFI_Api_Version, major_version);
SAME(Version, minor, XLA_FFI_Api_Version, minor_version);
SAME(Metadata, version, XLA_FFI_Metadata, api_version);
SAME(Metadata, traits, XLA_FFI_Metadata, traits);
SAME(MetadataExtension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(Buffer, data, XLA_FFI_Buffer, data);
SAME(Buffers, count, XLA_FFI_Args, size);
SAME(Buffers, at, XLA_FFI_Args, args);
SAME(Buffers, count, XLA_FFI_Rets, size);
SAME(Buffers, at, XLA_FFI_Rets, rets);
SAME(ArrayAttribute, count, XLA_FFI_Array, size);
SAME(ArrayAttribute, data, XLA_FFI_Array, data);
SAME(Attributes, count, XLA_FFI_Attrs, size);
SAME(Attributes, at, XLA_FFI_Attrs, attrs);
SAME(NewError, message, XLA_FFI_Error_Create_Args, message);
SAME(NewError, code, XLA_FFI_Error_Create_Args, errc);
SAME(Query<void*>, context, XLA_FFI_Stream_Get_Args, ctx);
SAME(Query<void*>, answer, XLA_FFI_Stream_Get_Args, stream);
SAME(Query<int32_t>, context, XLA_FFI_DeviceOrdinal_Get_Args, ctx);
SAME(Query<int32_t>, answer, XLA_FFI_DeviceOrdinal_Get_Args, device_ordinal);
SAME(Api, version, XLA_FFI_Api, api_version);
SAME(Api, create_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(Api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(Api, get_device, XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get);
SAME(CallFrame, api, XLA_FFI_CallFrame, api);
SAME(CallFrame, context, XLA_FFI_CallFrame, ctx);
SAME(CallFrame, arguments, XLA_FFI_CallFrame, args);
SAME(CallFrame, results, XLA_FFI_CallFrame, rets);
SAME(CallFrame, attributes, XLA_FFI_CallFrame, attrs);
