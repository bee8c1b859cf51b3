// Lets XLA's CPU runtime call a handler for CUDA. A frame is passed on with copies of its buffers in the stand-in
// driver's memory, and with a stream of the GPU that has the CPU device's number. No context is current meanwhile.
#include <cstddef>
#include <cstdint>
#include <deque>
#include <stdexcept>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
int cuCtxPushCurrent_v2(size_t), cuCtxPopCurrent_v2(size_t*), cuMemAlloc_v2(char**, size_t), cuMemFree_v2(char*);
int cuMemcpyHtoD_v2(char*, void*, size_t), cuMemcpyDtoH_v2(void*, char*, size_t);

struct {
    XLA_FFI_Handler* handlers[2];
    void* streams[4];
    size_t skew;  // of each buffer's address. It has no more alignment than that
} settings;
}

namespace {

thread_local XLA_FFI_ExecutionContext* execution;
thread_local int device;

XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* request) {
    if (request->struct_size != XLA_FFI_Stream_Get_Args_STRUCT_SIZE || request->extension_start ||
        request->ctx != execution)
        throw std::logic_error("a malformed request for the stream");
    request->stream = settings.streams[device];
    return nullptr;
}

size_t bytes_of(const XLA_FFI_Buffer& buffer) {
    size_t bytes = 1;
    switch (buffer.dtype) {
        case XLA_FFI_DataType_C128: bytes *= 2;
        case XLA_FFI_DataType_S64: case XLA_FFI_DataType_U64: case XLA_FFI_DataType_F64: case XLA_FFI_DataType_C64:
            bytes *= 2;
        case XLA_FFI_DataType_S32: case XLA_FFI_DataType_U32: case XLA_FFI_DataType_F32: bytes *= 2;
        case XLA_FFI_DataType_S16: case XLA_FFI_DataType_U16: case XLA_FFI_DataType_F16: case XLA_FFI_DataType_BF16:
            bytes *= 2;
    }
    for (int64_t axis = 0; axis < buffer.rank; axis++) bytes *= buffer.dims[axis];
    return bytes;
}

struct InContext {
    size_t context = device + 1;  // the stand-in's handle for a primary one
    InContext() { cuCtxPushCurrent_v2(context); }
    ~InContext() { cuCtxPopCurrent_v2(&context); }
};

struct Copy {
    XLA_FFI_Buffer buffer;
    void* host;
    bool is_result;
    char* memory = nullptr;

    Copy(void* original, bool is_result) : buffer(*(XLA_FFI_Buffer*)original), host(buffer.data), is_result(is_result) {
        InContext inside;
        cuMemAlloc_v2(&memory, bytes_of(buffer) + settings.skew);
        buffer.data = memory + settings.skew;
        if (!is_result) cuMemcpyHtoD_v2(memory + settings.skew, host, bytes_of(buffer));
    }

    ~Copy() {
        InContext inside;
        if (is_result) cuMemcpyDtoH_v2(host, (char*)buffer.data, bytes_of(buffer));
        cuMemFree_v2(memory);
    }
};

XLA_FFI_Error* pass_on(XLA_FFI_CallFrame* given, XLA_FFI_Handler* handler) {
    if (given->extension_start) return handler(given);
    XLA_FFI_DeviceOrdinal_Get_Args ordinal = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr, given->ctx};
    given->api->XLA_FFI_DeviceOrdinal_Get(&ordinal);
    execution = given->ctx, device = ordinal.device_ordinal;

    XLA_FFI_CallFrame frame = *given;
    XLA_FFI_Api api = *given->api;
    api.XLA_FFI_Stream_Get = get_stream;
    std::deque<Copy> copies;
    std::vector<void*> arguments, results;
    for (int64_t n = 0; n < frame.args.size; n++)
        arguments.push_back(&copies.emplace_back(frame.args.args[n], false).buffer);
    for (int64_t n = 0; n < frame.rets.size; n++)
        results.push_back(&copies.emplace_back(frame.rets.rets[n], true).buffer);
    frame.api = &api, frame.args.args = arguments.data(), frame.rets.rets = results.data();
    return handler(&frame);
}

}  // namespace

extern "C" XLA_FFI_Error* bridge_0(XLA_FFI_CallFrame* frame) { return pass_on(frame, settings.handlers[0]); }
extern "C" XLA_FFI_Error* bridge_1(XLA_FFI_CallFrame* frame) { return pass_on(frame, settings.handlers[1]); }

// As XLA asks for them when a handler is registered.
extern "C" uint32_t traits_of(XLA_FFI_Handler* handler) {
    XLA_FFI_Metadata metadata = {XLA_FFI_Metadata_STRUCT_SIZE};
    metadata.traits = ~0u;
    XLA_FFI_Metadata_Extension extension = {{XLA_FFI_Metadata_Extension_STRUCT_SIZE, XLA_FFI_Extension_Metadata}};
    extension.metadata = &metadata;
    XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE, &extension.extension_base};
    handler(&frame);
    return metadata.traits;
}
