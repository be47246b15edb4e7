/*
 * gdr-transport: CUDA-aware point-to-point messaging. SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * Errors    A call returns GDRT_OK or a status, and then gdrt_last_error() names the cause and the remedy.
 * Buffers   A buffer is any host or device pointer. Nothing touches it after its call or its request has ended.
 * Structs   Start each from GDRT_INIT(type). Every config, options and transfer argument may be NULL.
 * Handles   A context owns all that is made from it, and gdrt_context_destroy frees it all. Layouts have no context.
 * Threads   Any thread may make any call, but a handle must not be in use while or after it is destroyed.
 */

#ifndef GDRTRANSPORT_H
#define GDRTRANSPORT_H

/* Generated from the library's sources by cbindgen. Do not edit. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * Initialises a struct of this library to its size and the defaults: `gdrt_options o = GDRT_INIT(gdrt_options);`
 */
#ifdef __cplusplus
#define GDRT_INIT(type) ([] { type gdrt_value{}; gdrt_value.size = sizeof(type); return gdrt_value; }())
#else
#define GDRT_INIT(type) {.size = sizeof(type)}
#endif

/**
 * The version of this header, as major * 1000000 + minor * 1000 + patch.
 */
#define GDRT_VERSION 1000

/**
 * The length of an address.
 */
#define GDRT_ADDRESS_LEN 256

/**
 * A time-out that never passes.
 */
#define GDRT_FOREVER 18446744073709551615ull

/**
 * `gdrt_options.mask` applies.
 */
#define GDRT_OPTION_MASK 1

/**
 * `gdrt_options.timeout_ns` applies.
 */
#define GDRT_OPTION_TIMEOUT 2

/**
 * `gdrt_options.stream` applies.
 */
#define GDRT_OPTION_STREAM 4

/**
 * A send completes only once a receive has matched it.
 */
#define GDRT_OPTION_SYNCHRONOUS 8

/**
 * A get or a put has the region's owner receive an empty message, with `gdrt_options.notify_tag` and `word`, once the
 * bytes have been read or are in place.
 */
#define GDRT_OPTION_NOTIFY 16

/**
 * Host memory, where a call takes a CUDA device ordinal.
 */
#define GDRT_HOST -1

/**
 * The length of the arrays that are indexed by a path or a copier.
 */
#define GDRT_MAX_CHOICES 16

/**
 * One matching domain: messages from all its peers meet its receives here.
 */
typedef struct gdrt_context gdrt_context;

/**
 * One peer of a context. A peer has one handle, so two endpoints are the same peer if the pointers are equal.
 */
typedef struct gdrt_endpoint gdrt_endpoint;

/**
 * The exchange of a device grid's faces with the neighbouring ranks, straight from and into the grid, in two launches.
 *
 * The grid is a row-major array whose outermost layers are its halo. Each exchange fills those with the neighbours'
 * adjoining layers. Edges and corners of the halo are left alone, and so is a side with no neighbour.
 */
typedef struct gdrt_halo gdrt_halo;

/**
 * Which bytes of a buffer make up a message, and in what order. Name it in `gdrt_options`.
 *
 * A send with any layout matches a receive with any other, or with none. A layout belongs to no context, and
 * any number of calls may use it at once.
 */
typedef struct gdrt_layout gdrt_layout;

/**
 * A port at which a context accepts peers that prove its secret.
 */
typedef struct gdrt_listener gdrt_listener;

/**
 * Hands out the outcomes of many requests, in the order in which they end.
 */
typedef struct gdrt_queue gdrt_queue;

/**
 * Memory that any peer with its key can get from, or put into too, with no call of its owner's.
 */
typedef struct gdrt_region gdrt_region;

/**
 * The ranks of a job, with an endpoint for each.
 */
typedef struct gdrt_world gdrt_world;

/**
 * `GDRT_OK` or a `GDRT_ERROR_*`. Later versions may add more.
 */
typedef int32_t gdrt_status;

/**
 * Settings for a new context.
 */
typedef struct gdrt_config {
    /**
     * `sizeof(gdrt_config)`.
     */
    size_t size;
    /**
     * NULL, or a list that ends in NULL of strings such as "GDRT_PATHS=staged,host". They override the variables.
     */
    const char *const *settings;
} gdrt_config;

/**
 * What a peer needs to connect to a context. Its size is fixed. It holds a secret, so do not log it.
 */
typedef struct gdrt_address {
    /**
     * Opaque, and the same on every architecture.
     */
    uint8_t bytes[GDRT_ADDRESS_LEN];
} gdrt_address;

/**
 * How frames reach a peer: a `GDRT_LINK_*`. Later versions may add more.
 */
typedef uint32_t gdrt_link;

/**
 * Gathers `len` bytes at `mine` from every rank into `all`, in rank order, as `MPI_Allgather` does. Returns 0 on
 * success.
 */
typedef int (*gdrt_all_gather)(void *user, const void *mine, void *all, size_t len);

/**
 * The type of the elements that are reduced: a `GDRT_TYPE_*`.
 */
typedef uint32_t gdrt_type;

/**
 * How the ranks' elements are combined, in order of rank: a `GDRT_OP_*`. A NaN on any rank gives NaN.
 *
 * No operation has the number of a type, so that swapping the two arguments is an error.
 */
typedef uint32_t gdrt_op;

/**
 * Options for one send, receive, probe, get or put, which uses those that concern it.
 *
 * Zero means something for the mask, the time-out, the stream and the tag, so each has a flag. Setting one without its flag
 * is an error.
 */
typedef struct gdrt_options {
    /**
     * `sizeof(gdrt_options)`.
     */
    size_t size;
    /**
     * Any of `GDRT_OPTION_*`.
     */
    uint64_t flags;
    /**
     * The bits of the tag that a receive or probe compares. 0 matches any tag.
     */
    uint64_t mask;
    /**
     * How long to wait for a match. A transfer that has matched runs to its end.
     */
    uint64_t timeout_ns;
    /**
     * A `cudaStream_t` or `CUstream`. The buffer is left alone until the work now queued there has finished.
     * Without one the buffer comes only after synchronous calls such as `cudaMemcpy`, as in MPI.
     */
    void *stream;
    /**
     * A value that travels with a send, outside the buffer and the matching.
     */
    uint64_t word;
    /**
     * The bytes of its buffer that a send takes, or NULL for all. The length in the call is still the whole buffer's.
     */
    const struct gdrt_layout *send_layout;
    /**
     * The same for a receive.
     */
    const struct gdrt_layout *recv_layout;
    /**
     * The tag of a get's or a put's notification.
     */
    uint64_t notify_tag;
} gdrt_options;

/**
 * Bytes of a buffer. Its size is fixed.
 */
typedef struct gdrt_range {
    /**
     * Where they begin.
     */
    size_t offset;
    /**
     * How many they are.
     */
    size_t len;
} gdrt_range;

/**
 * One of several separate buffers. Its size is fixed.
 */
typedef struct gdrt_buffer {
    /**
     * A host or device pointer.
     */
    void *buf;
    /**
     * Its length in bytes.
     */
    size_t len;
} gdrt_buffer;

/**
 * How a message's bytes move: a `GDRT_PATH_*`. Later versions may add more.
 */
typedef uint32_t gdrt_path;

/**
 * How a path moves the bytes: a `GDRT_METHOD_*`. Later versions may add more.
 */
typedef uint32_t gdrt_method;

/**
 * Why a path was passed over: a `GDRT_REASON_*`. Later versions may add more.
 */
typedef uint32_t gdrt_reason;

/**
 * What copies between a GPU and host memory on the staged path: a `GDRT_COPIER_*`. Later versions may add more.
 */
typedef uint32_t gdrt_copier;

/**
 * The report of a send, a receive or a probe. It is filled after a failure too, with zero for what is not known.
 */
typedef struct gdrt_transfer {
    /**
     * `sizeof(gdrt_transfer)`.
     */
    size_t size;
    /**
     * The other side, also after an error that is about one peer. NULL if that endpoint has been destroyed.
     */
    struct gdrt_endpoint *peer;
    /**
     * The message's whole length in bytes, even if it was truncated.
     */
    size_t len;
    /**
     * The message's tag.
     */
    uint64_t tag;
    /**
     * The message's user word.
     */
    uint64_t word;
    /**
     * How it ended.
     */
    gdrt_status status;
    /**
     * The path that the bytes took. An eager send from host memory reports host, whatever it is received into.
     */
    gdrt_path path;
    /**
     * The link to the peer.
     */
    gdrt_link link;
    /**
     * How the path moved the bytes.
     */
    gdrt_method method;
    /**
     * Why a more direct way was passed over, or why there was no path.
     */
    gdrt_reason reason;
    /**
     * What staged the bytes on this side.
     */
    gdrt_copier copier;
} gdrt_transfer;

/**
 * A message that `gdrt_claim` took out of matching. Like a request, it is a checked value.
 */
typedef uint64_t gdrt_message;

/**
 * A send or receive in progress. It is a checked value, not a pointer: one that has ended gives `GDRT_ERROR_STALE`.
 *
 * The test or wait that sees it end, well or badly, frees it and sets the caller's variable to `GDRT_REQUEST_NULL`.
 */
typedef uint64_t gdrt_request;

/**
 * What a peer needs to use a region. Hand it over by any means. It cannot be guessed, so don't log it. Its size is fixed.
 */
typedef struct gdrt_key {
    /**
     * Opaque.
     */
    uint8_t bytes[32];
} gdrt_key;

/**
 * One end of a channel: a device buffer that is matched once with one of the peer's, and then moved any number of
 * times. It is a checked value, not a pointer: one that has been destroyed gives `GDRT_ERROR_STALE`.
 */
typedef uint64_t gdrt_channel;

/**
 * How much is logged: a `GDRT_LOG_*`. Each level includes those before it.
 */
typedef uint32_t gdrt_log_level;

/**
 * Takes one line, without a newline, that is valid during the call.
 *
 * It runs on any thread, on several at once, and under the library's locks: it must not call the library.
 */
typedef void (*gdrt_log_callback)(void *user, gdrt_log_level level, const char *line);

/**
 * Which path a buffer would take to a peer, and why not the others.
 */
typedef struct gdrt_explanation {
    /**
     * `sizeof(gdrt_explanation)`.
     */
    size_t size;
    /**
     * The length of the whole text, without its NUL.
     */
    size_t text_len;
    /**
     * The path, or `GDRT_PATH_NONE` if the transfer would fail for lack of one.
     */
    gdrt_path path;
    /**
     * The link to the peer.
     */
    gdrt_link link;
    /**
     * How the path would move the bytes.
     */
    gdrt_method method;
    /**
     * What would stage the bytes on this side.
     */
    gdrt_copier copier;
    /**
     * By path: why it would not be taken.
     */
    gdrt_reason why_not[GDRT_MAX_CHOICES];
} gdrt_explanation;

/**
 * A number of messages and their total length. Its size is fixed.
 */
typedef struct gdrt_traffic {
    /**
     * The number of messages.
     */
    uint64_t messages;
    /**
     * Their total length.
     */
    uint64_t bytes;
} gdrt_traffic;

/**
 * What a context has done since it was made.
 */
typedef struct gdrt_counters {
    /**
     * `sizeof(gdrt_counters)`.
     */
    size_t size;
    /**
     * By path: sends that succeeded.
     */
    struct gdrt_traffic sent[GDRT_MAX_CHOICES];
    /**
     * By path: receives that succeeded.
     */
    struct gdrt_traffic received[GDRT_MAX_CHOICES];
    /**
     * By copier: what it staged.
     */
    struct gdrt_traffic copied[GDRT_MAX_CHOICES];
    /**
     * Bytes copied between a GPU and a staging buffer in host memory.
     */
    uint64_t staged_bytes;
    /**
     * Transfers that took a slower way because a faster one failed.
     */
    uint64_t fallbacks;
    /**
     * Allocations of peers that this context has mapped.
     */
    uint64_t mappings_opened;
    /**
     * How many of those it has unmapped again.
     */
    uint64_t mappings_closed;
    /**
     * Sends and receives that succeeded with a layout of several pieces on this side.
     */
    struct gdrt_traffic with_layout;
    /**
     * Gets and puts of peers that succeeded in this context's regions.
     */
    struct gdrt_traffic served;
} gdrt_counters;

/**
 * Success.
 */
#define GDRT_OK 0

/**
 * A pointer, struct, buffer, address or other argument cannot be used.
 */
#define GDRT_ERROR_INVALID_ARGUMENT 1

/**
 * A setting is unknown, or has a value that cannot be used.
 */
#define GDRT_ERROR_CONFIG 2

/**
 * The time-out passed before a match or a connection. No message was consumed or delivered.
 */
#define GDRT_ERROR_TIMEOUT 3

/**
 * The request was cancelled before a match. No message was consumed or delivered.
 */
#define GDRT_ERROR_CANCELLED 4

/**
 * The message was longer than the receive buffer, which holds its first bytes. The transfer has its whole length.
 */
#define GDRT_ERROR_TRUNCATED 5

/**
 * No allowed path or link can do the job. The transfer has the reason.
 */
#define GDRT_ERROR_NO_PATH 6

/**
 * A documented limit was reached.
 */
#define GDRT_ERROR_LIMIT 7

/**
 * Either side closed the endpoint or its context.
 */
#define GDRT_ERROR_CLOSED 8

/**
 * The peer died, or went away without closing.
 */
#define GDRT_ERROR_PEER_LOST 9

/**
 * The peer could not do its half of this transfer. The endpoint lives on.
 */
#define GDRT_ERROR_PEER_FAILED 10

/**
 * The peer has another secret or belongs to another job.
 */
#define GDRT_ERROR_AUTHENTICATION 11

/**
 * The peer speaks another wire version, or broke the protocol.
 */
#define GDRT_ERROR_PROTOCOL 12

/**
 * The CUDA driver is missing or reported an error.
 */
#define GDRT_ERROR_CUDA 13

/**
 * The operating system reported an error.
 */
#define GDRT_ERROR_SYSTEM 14

/**
 * The context was inherited through `fork`.
 */
#define GDRT_ERROR_FORKED 15

/**
 * The request or message has already ended, or never existed.
 */
#define GDRT_ERROR_STALE 16

/**
 * A flag or a field is set that this version of the library does not know.
 */
#define GDRT_ERROR_UNSUPPORTED 17

/**
 * A bug in the library. The context should not be used further.
 */
#define GDRT_ERROR_INTERNAL 18

/**
 * `int8_t`.
 */
#define GDRT_TYPE_INT8 1

/**
 * `uint8_t`.
 */
#define GDRT_TYPE_UINT8 2

/**
 * `int16_t`.
 */
#define GDRT_TYPE_INT16 3

/**
 * `uint16_t`.
 */
#define GDRT_TYPE_UINT16 4

/**
 * `int32_t`.
 */
#define GDRT_TYPE_INT32 5

/**
 * `uint32_t`.
 */
#define GDRT_TYPE_UINT32 6

/**
 * `int64_t`.
 */
#define GDRT_TYPE_INT64 7

/**
 * `uint64_t`.
 */
#define GDRT_TYPE_UINT64 8

/**
 * CUDA's `__half`. It is combined as `float`, and rounded once.
 */
#define GDRT_TYPE_HALF 9

/**
 * CUDA's `__nv_bfloat16`. It is combined as `float`, and rounded once.
 */
#define GDRT_TYPE_BFLOAT16 10

/**
 * `float`.
 */
#define GDRT_TYPE_FLOAT 11

/**
 * `double`.
 */
#define GDRT_TYPE_DOUBLE 12

/**
 * The sum. Integers wrap around.
 */
#define GDRT_OP_SUM 101

/**
 * The product. Integers wrap around.
 */
#define GDRT_OP_PRODUCT 102

/**
 * The least.
 */
#define GDRT_OP_MIN 103

/**
 * The greatest.
 */
#define GDRT_OP_MAX 104

/**
 * The sum divided by the number of ranks. For integers it cannot overflow, and is rounded towards zero.
 */
#define GDRT_OP_AVERAGE 105

/**
 * No message.
 */
#define GDRT_MESSAGE_NULL 0

/**
 * No request. The calls that take an array skip it.
 */
#define GDRT_REQUEST_NULL 0

/**
 * No channel.
 */
#define GDRT_CHANNEL_NULL 0

/**
 * Nothing.
 */
#define GDRT_LOG_OFF 0

/**
 * Errors.
 */
#define GDRT_LOG_ERROR 1

/**
 * Lost peers, failed paths and misspelt variables. This is the default.
 */
#define GDRT_LOG_WARN 2

/**
 * Notices.
 */
#define GDRT_LOG_INFO 3

/**
 * Connections and set-up.
 */
#define GDRT_LOG_DEBUG 4

/**
 * Every transfer, with its path.
 */
#define GDRT_LOG_TRACE 5

/**
 * No path.
 */
#define GDRT_PATH_NONE 0

/**
 * From GPU to GPU on one host, without passing through host memory.
 */
#define GDRT_PATH_CUDA_IPC 1

/**
 * The network card reads or writes GPU memory.
 */
#define GDRT_PATH_GDR 2

/**
 * To or from a GPU through pinned host memory.
 */
#define GDRT_PATH_STAGED 3

/**
 * From host memory to host memory.
 */
#define GDRT_PATH_HOST 4

/**
 * No link.
 */
#define GDRT_LINK_NONE 0

/**
 * Shared memory, on one host.
 */
#define GDRT_LINK_SHM 1

/**
 * A TCP connection.
 */
#define GDRT_LINK_TCP 2

/**
 * InfiniBand or RoCE.
 */
#define GDRT_LINK_RDMA 3

/**
 * No method.
 */
#define GDRT_METHOD_NONE 0

/**
 * Together with the envelope, without waiting for the receive.
 */
#define GDRT_METHOD_EAGER 1

/**
 * In chunks through host buffers of the library, with the copies overlapping.
 */
#define GDRT_METHOD_PIPELINED 2

/**
 * In one copy, from buffer to buffer.
 */
#define GDRT_METHOD_DIRECT 3

/**
 * In two copies, through a bounce buffer on a GPU.
 */
#define GDRT_METHOD_DEVICE_RING 4

/**
 * Nothing was staged.
 */
#define GDRT_COPIER_NONE 0

/**
 * The CPU, through GDRCopy's mapping of GPU memory.
 */
#define GDRT_COPIER_GDRCOPY 1

/**
 * The network card, talking to itself.
 */
#define GDRT_COPIER_LOOPBACK 2

/**
 * The GPU's copy engine.
 */
#define GDRT_COPIER_COPY_ENGINE 3

/**
 * The library's persistent kernel, in the copy engine's place.
 */
#define GDRT_COPIER_GPU_KERNEL 4

/**
 * Nothing was passed over.
 */
#define GDRT_REASON_NONE 0

/**
 * `GDRT_PATHS` does not allow it.
 */
#define GDRT_REASON_FORBIDDEN 1

/**
 * A faster path is available.
 */
#define GDRT_REASON_SLOWER 2

/**
 * A buffer is in host memory.
 */
#define GDRT_REASON_HOST_MEMORY 3

/**
 * A buffer is in device memory.
 */
#define GDRT_REASON_DEVICE_MEMORY 4

/**
 * The link is not shm.
 */
#define GDRT_REASON_NOT_SHM 5

/**
 * The link is not rdma.
 */
#define GDRT_REASON_NOT_RDMA 6

/**
 * Both processes share one GPU, and staging is quicker.
 */
#define GDRT_REASON_SHARED_GPU 7

/**
 * Neither buffer can be shared with another process.
 */
#define GDRT_REASON_NOT_EXPORTABLE 8

/**
 * The send buffer cannot be shared, and the sender may not write the other.
 */
#define GDRT_REASON_PULL_ONLY 9

/**
 * The buffer spans too many allocations.
 */
#define GDRT_REASON_TOO_MANY_CHUNKS 10

/**
 * Memory could not be exported.
 */
#define GDRT_REASON_EXPORT_FAILED 11

/**
 * The peer's memory could not be mapped.
 */
#define GDRT_REASON_IMPORT_FAILED 12

/**
 * One process cannot map the other's GPU.
 */
#define GDRT_REASON_GPU_UNREACHABLE 13

/**
 * A trial copy's bytes did not arrive.
 */
#define GDRT_REASON_TRIAL_CORRUPT 14

/**
 * The buffer or the endpoint cannot be used.
 */
#define GDRT_REASON_UNUSABLE 15

/**
 * The message is quicker staged.
 */
#define GDRT_REASON_SHORT 16

/**
 * The network card is further from the GPU than `GDRT_GDR_LEVEL` allows.
 */
#define GDRT_REASON_NIC_TOO_FAR 17

/**
 * The network card cannot register this GPU's memory.
 */
#define GDRT_REASON_GDR_UNAVAILABLE 18

/**
 * A network card cannot reach this kind of device memory.
 */
#define GDRT_REASON_NOT_REGISTRABLE 19

/**
 * The buffer could not be registered.
 */
#define GDRT_REASON_REGISTRATION_FAILED 20

/**
 * No copier that `GDRT_COPIERS` allows can do the copy.
 */
#define GDRT_REASON_NO_COPIER 21

/**
 * The transfer is in stream order, or a stream was waiting for one.
 */
#define GDRT_REASON_STREAM_ORDERED 22

/**
 * The network cards nearest to the GPU no longer reach this peer.
 */
#define GDRT_REASON_NIC_LOST 23

/**
 * The message was short and had no receive yet, so it was staged to let its send complete.
 */
#define GDRT_REASON_NO_RECEIVE 24

/**
 * No rail joins the network cards nearest to the GPU to those that carry the message at the peer.
 */
#define GDRT_REASON_NO_RAIL 25

/**
 * The buffer has a layout of several pieces, and the network card takes device memory only in one.
 */
#define GDRT_REASON_SCATTERED 26

/**
 * The driver copies a layout piece by piece, since the library's kernels are not loaded or cannot reach the memory.
 */
#define GDRT_REASON_NO_KERNEL 27

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * A status's short name, such as "timeout", or "unknown". The text is static.
 */
const char *gdrt_status_name(gdrt_status status);

/**
 * The cause and remedy of this thread's last failed call, on one line; "" if none has failed.
 *
 * The text is valid until the thread's next failed call.
 */
const char *gdrt_last_error(void);

/**
 * The version of the loaded library, in the form of `GDRT_VERSION`.
 */
uint32_t gdrt_version(void);

/**
 * The version of the loaded library, as "major.minor.patch". The text is static.
 */
const char *gdrt_version_string(void);

/**
 * Makes a context from the defaults, then the `GDRT_*` variables, then `config`.
 *
 * It does not start CUDA. If this thread has a CUDA context, it loads the library's kernels into that, and the driver
 * may first wait for running ones.
 */
gdrt_status gdrt_context_create(const struct gdrt_config *config, struct gdrt_context **out);

/**
 * Stops accepting and closes every endpoint, but frees nothing.
 *
 * Other threads' sends, receives, probes, accepts, barriers and waits on queues return, so that they can be joined
 * before the context is destroyed. It fails if anything that was sent had to be given up.
 */
gdrt_status gdrt_context_close(struct gdrt_context *context);

/**
 * Closes the context and frees it, with its endpoints, listeners, worlds, queues, requests, messages, channels,
 * halo exchanges and memory.
 *
 * What was sent is still delivered. NULL is ignored, and so is a context that was inherited through `fork`.
 */
void gdrt_context_destroy(struct gdrt_context *context);

/**
 * Gives every setting in force, in the form of `gdrt_config.settings`, with the secret hidden.
 *
 * The list lives as long as the context.
 */
gdrt_status gdrt_context_settings(struct gdrt_context *context, const char *const **out);

/**
 * Does the work that is ready, without waiting. Calling it is never required.
 *
 * `worked`, which may be NULL, tells whether there was any.
 */
gdrt_status gdrt_progress(struct gdrt_context *context, bool *worked);

/**
 * Connects to a listener at "host:port", retrying until `GDRT_CONNECT_TIMEOUT` while nobody listens there.
 */
gdrt_status gdrt_connect(struct gdrt_context *context, const char *host_port, struct gdrt_endpoint **out);

/**
 * Gives the context's address, to hand to peers by any means. From now on it accepts them in the background.
 */
gdrt_status gdrt_context_address(struct gdrt_context *context, struct gdrt_address *out);

/**
 * Gives the endpoint for the context that has `address`, which may be this one.
 *
 * Two contexts share one such connection, whichever of them asks first and even if both ask at once.
 */
gdrt_status gdrt_connect_to(struct gdrt_context *context,
                            const struct gdrt_address *address,
                            struct gdrt_endpoint **out);

/**
 * An endpoint on which receives and probes take messages from any peer. NULL if `context` is.
 *
 * When a connected peer dies, the waiting receives of this kind fail with `GDRT_ERROR_PEER_LOST`; if there is none,
 * the next that would have to wait does.
 */
struct gdrt_endpoint *gdrt_any_source(struct gdrt_context *context);

/**
 * The link that carries the endpoint's frames, or `GDRT_LINK_NONE` after an error.
 */
gdrt_link gdrt_endpoint_link(struct gdrt_endpoint *endpoint);

/**
 * Closes the endpoint, but keeps its handle valid. What was sent is still delivered.
 *
 * It waits until what was sent has reached the peer's host, for as long as the peer lives, unless `GDRT_CLOSE_TIMEOUT`
 * sets a bound. Unfinished sends get 5 s, or that bound, to find their receives; past that they fail, and so does this call.
 * It also fails if the peer is lost meanwhile, and what was sent is not known to have reached its host.
 * Receives that have not matched fail with `GDRT_ERROR_CLOSED`.
 */
gdrt_status gdrt_endpoint_close(struct gdrt_endpoint *endpoint);

/**
 * Closes the endpoint and frees its handle, for a context that outlives many peers.
 *
 * Its requests still have to be waited for. NULL and the any-source endpoint are ignored.
 */
void gdrt_endpoint_destroy(struct gdrt_endpoint *endpoint);

/**
 * Listens at "host:port". Port 0 picks a free one; see `gdrt_listener_address`.
 */
gdrt_status gdrt_listen(struct gdrt_context *context, const char *host_port, struct gdrt_listener **out);

/**
 * The "host:port" that it listens at, or NULL if `listener` is. The text lives as long as the listener.
 */
const char *gdrt_listener_address(struct gdrt_listener *listener);

/**
 * Waits for the next peer. Handshakes run in the background, so the peer's `gdrt_connect` does not wait for this.
 */
gdrt_status gdrt_accept(struct gdrt_listener *listener, struct gdrt_endpoint **out);

/**
 * Like `gdrt_accept`, but gives up with `GDRT_ERROR_TIMEOUT` after `timeout_ns`.
 */
gdrt_status gdrt_accept_timeout(struct gdrt_listener *listener, uint64_t timeout_ns, struct gdrt_endpoint **out);

/**
 * Stops listening, and closes the peers that were never accepted. NULL is ignored.
 */
void gdrt_listener_destroy(struct gdrt_listener *listener);

/**
 * Joins the job that a launcher started: by PMIx, by PMI-1 or through a root address. Every rank must call it.
 *
 * A process that no launcher started is rank 0 of 1.
 */
gdrt_status gdrt_world_join(struct gdrt_context *context, struct gdrt_world **out);

/**
 * Makes a world through the caller's own all-gather, which is called once, on this thread, with `user`.
 */
gdrt_status gdrt_world_create(struct gdrt_context *context,
                              int rank,
                              int size,
                              gdrt_all_gather all_gather,
                              void *user,
                              struct gdrt_world **out);

/**
 * This process's rank, or -1 if `world` is NULL.
 */
int gdrt_world_rank(struct gdrt_world *world);

/**
 * The number of ranks, or -1 if `world` is NULL.
 */
int gdrt_world_size(struct gdrt_world *world);

/**
 * This process's place among the ranks on its host, for choosing a GPU, or -1 if `world` is NULL.
 */
int gdrt_world_local_rank(struct gdrt_world *world);

/**
 * How the ranks found each other, or NULL if `world` is. The text lives as long as the world.
 */
const char *gdrt_world_launcher(struct gdrt_world *world);

/**
 * Gives the endpoint for a rank, which may be this one, connecting on first use. The context owns it.
 */
gdrt_status gdrt_world_endpoint(struct gdrt_world *world, int rank, struct gdrt_endpoint **out);

/**
 * Gives this rank's neighbours in a Cartesian grid of all ranks, for `gdrt_halo_open`. `ranks` has how many lie along
 * each of the `dimensions`, of which the last runs fastest, as in MPI. An axis wraps around if its `periodic` is not 0.
 * Every rank calls it, and it fails on all unless they give the same arguments.
 *
 * `out` gets two for each axis: the endpoints beyond its lower and its upper end, or NULL. The context owns them.
 */
gdrt_status gdrt_world_neighbours(struct gdrt_world *world,
                                  size_t dimensions,
                                  const int *ranks,
                                  const int *periodic,
                                  struct gdrt_endpoint **out);

/**
 * The rank of a peer, such as a transfer's, or -1 if it is not of this world or an argument is NULL.
 */
int gdrt_world_rank_of(struct gdrt_world *world, struct gdrt_endpoint *endpoint);

/**
 * Waits until every rank has called it, however long that takes. It fails if a rank has left or died instead.
 *
 * It does not wait for transfers. Closing the context ends it, and counts as leaving.
 */
gdrt_status gdrt_world_barrier(struct gdrt_world *world);

/**
 * Frees the world. The endpoints that it gave stay open. NULL is ignored.
 */
void gdrt_world_destroy(struct gdrt_world *world);

/**
 * Reduces the `count` elements of every rank's `input` into `output`, which may be the same buffer. Every rank gets the
 * same bits, and so does every run.
 *
 * This holds for all collectives. Every rank must make the same calls in the same order. Each blocks until its output is
 * visible to the CPU and to every stream, and takes the time-out and the stream of `options`. If ranks disagree on a call,
 * or one's arguments cannot be used, all get `GDRT_ERROR_INVALID_ARGUMENT` and the world can be used on. After any other
 * error every later collective of the world fails, on every rank.
 */
gdrt_status gdrt_world_all_reduce(struct gdrt_world *world,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  gdrt_type type,
                                  gdrt_op op,
                                  const struct gdrt_options *options);

/**
 * Reduces `input`, which has `count` elements for each rank, and leaves this rank's `count` of the result in `output`.
 * That may be this rank's own part of `input`.
 */
gdrt_status gdrt_world_reduce_scatter(struct gdrt_world *world,
                                      const void *input,
                                      void *output,
                                      size_t count,
                                      gdrt_type type,
                                      gdrt_op op,
                                      const struct gdrt_options *options);

/**
 * Copies `len` bytes from the `buffer` of rank `root` to that of every other.
 */
gdrt_status gdrt_world_broadcast(struct gdrt_world *world,
                                 void *buffer,
                                 size_t len,
                                 int root,
                                 const struct gdrt_options *options);

/**
 * Fills `output` with the `len` bytes of every rank's `input`, in order of rank. `input` may be this rank's own part of it.
 */
gdrt_status gdrt_world_all_gather(struct gdrt_world *world,
                                  const void *input,
                                  void *output,
                                  size_t len,
                                  const struct gdrt_options *options);

/**
 * Sends each rank its `len` bytes of `input`, and fills `output` with those from them. The two may be the same buffer.
 */
gdrt_status gdrt_world_all_to_all(struct gdrt_world *world,
                                  const void *input,
                                  void *output,
                                  size_t len,
                                  const struct gdrt_options *options);

/**
 * As `gdrt_world_all_to_all`, with `input_lens[r]` bytes for rank `r`, and `output_lens[r]` from it. The parts follow each
 * other from the start of each buffer. A length must be the same at both of its ranks.
 */
gdrt_status gdrt_world_all_to_all_uneven(struct gdrt_world *world,
                                         const void *input,
                                         const size_t *input_lens,
                                         void *output,
                                         const size_t *output_lens,
                                         const struct gdrt_options *options);

/**
 * Makes a world of the ranks that give the same `color`, numbered in order of `key`, and then of their ranks here.
 *
 * It shares this world's context, and is otherwise independent: other threads may use it meanwhile, and it may outlive
 * this one.
 */
gdrt_status gdrt_world_split(struct gdrt_world *world,
                             uint64_t color,
                             int64_t key,
                             const struct gdrt_options *options,
                             struct gdrt_world **out);

/**
 * Ends the collective that is running, on any thread, and fails all later ones. It does not wait for that.
 *
 * They give `GDRT_ERROR_CANCELLED` here, and `GDRT_ERROR_PEER_FAILED` on the other ranks.
 */
gdrt_status gdrt_world_abort(struct gdrt_world *world);

/**
 * Makes the layout of a box within a row-major array whose elements have `element` bytes: `size` elements from `start`
 * on, in each of the `dimensions` of `shape`.
 *
 * It may have eight dimensions, not counting those of size 1 and those that continue the next without a gap.
 */
gdrt_status gdrt_layout_subarray(size_t element,
                                 size_t dimensions,
                                 const size_t *shape,
                                 const size_t *start,
                                 const size_t *size,
                                 struct gdrt_layout **out);

/**
 * Makes the layout of elements of `element` bytes at regular distances: the one at `[i, j, ...]` is element
 * `start + i * strides[0] + j * strides[1] + ...` of the buffer, and the last index runs fastest.
 */
gdrt_status gdrt_layout_strided(size_t element,
                                size_t start,
                                size_t dimensions,
                                const size_t *size,
                                const size_t *strides,
                                struct gdrt_layout **out);

/**
 * Makes the layout of `count` blocks of `len` bytes, in the order of `indices`. Block `i` begins at byte `i * len`.
 */
gdrt_status gdrt_layout_blocks(size_t len, const int64_t *indices, size_t count, struct gdrt_layout **out);

/**
 * Makes the layout of `count` ranges of bytes, in the order given.
 */
gdrt_status gdrt_layout_ranges(const struct gdrt_range *ranges, size_t count, struct gdrt_layout **out);

/**
 * Makes the layout of `count` separate buffers, one after another. A call that is given it takes NULL and 0 for its own
 * buffer. They must all be in host memory, or all on one GPU.
 */
gdrt_status gdrt_layout_buffers(const struct gdrt_buffer *buffers, size_t count, struct gdrt_layout **out);

/**
 * How many bytes the layout picks, or 0 for NULL.
 */
size_t gdrt_layout_len(const struct gdrt_layout *layout);

/**
 * Frees a layout. Requests, claimed messages and channels that were given it go on. NULL is ignored.
 */
void gdrt_layout_destroy(struct gdrt_layout *layout);

/**
 * Sends `len` bytes. On return the buffer may be reused; the peer need not have the bytes yet.
 *
 * Past `GDRT_EAGER_LIMIT` or `GDRT_EAGER_CREDIT` it waits for its receive, so two peers that both send that much first
 * should use `gdrt_sendrecv`.
 */
gdrt_status gdrt_send(struct gdrt_endpoint *endpoint,
                      const void *buf,
                      size_t len,
                      uint64_t tag,
                      const struct gdrt_options *options,
                      struct gdrt_transfer *transfer);

/**
 * Receives the earliest matching message. On return its bytes are visible to the CPU and to every stream.
 */
gdrt_status gdrt_recv(struct gdrt_endpoint *endpoint,
                      void *buf,
                      size_t capacity,
                      uint64_t tag,
                      const struct gdrt_options *options,
                      struct gdrt_transfer *transfer);

/**
 * Sends to `to` and receives from `from` at once, so that a pair or a ring of peers can all call it.
 *
 * The two buffers may begin at the same address, at the cost of a copy. Any other overlap is an error, unless a side
 * has a layout. Two boxes of one array that share no element need no copy.
 *
 * The options apply to both halves, and `transfer` reports the receive. If the send fails, the receive is cancelled
 * and the call returns the send's status; `transfer->status` then tells whether a message had been received.
 */
gdrt_status gdrt_sendrecv(struct gdrt_endpoint *to,
                          const void *send_buf,
                          size_t len,
                          uint64_t send_tag,
                          struct gdrt_endpoint *from,
                          void *recv_buf,
                          size_t capacity,
                          uint64_t recv_tag,
                          const struct gdrt_options *options,
                          struct gdrt_transfer *transfer);

/**
 * Waits until a matching message has arrived and reports its peer, length, tag and word, leaving it for a receive.
 */
gdrt_status gdrt_probe(struct gdrt_endpoint *endpoint,
                       uint64_t tag,
                       const struct gdrt_options *options,
                       struct gdrt_transfer *transfer);

/**
 * Like `gdrt_probe`, but clears `found` rather than wait.
 */
gdrt_status gdrt_try_probe(struct gdrt_endpoint *endpoint,
                           uint64_t tag,
                           const struct gdrt_options *options,
                           bool *found,
                           struct gdrt_transfer *transfer);

/**
 * A matched probe: like `gdrt_probe`, but takes the message, so that no other receive can.
 *
 * Pass it to `gdrt_message_recv`, `gdrt_message_irecv` or `gdrt_message_discard`.
 */
gdrt_status gdrt_claim(struct gdrt_endpoint *endpoint,
                       uint64_t tag,
                       const struct gdrt_options *options,
                       gdrt_message *out,
                       struct gdrt_transfer *transfer);

/**
 * Like `gdrt_claim`, but gives `GDRT_MESSAGE_NULL` rather than wait.
 */
gdrt_status gdrt_try_claim(struct gdrt_endpoint *endpoint,
                           uint64_t tag,
                           const struct gdrt_options *options,
                           gdrt_message *out,
                           struct gdrt_transfer *transfer);

/**
 * Receives a claimed message, and sets the caller's variable to `GDRT_MESSAGE_NULL`.
 *
 * It has already matched, so of the options only the stream and the layout apply. If the variable is cleared, the message is gone
 * even after a failure.
 */
gdrt_status gdrt_message_recv(gdrt_message *message,
                              void *buf,
                              size_t capacity,
                              const struct gdrt_options *options,
                              struct gdrt_transfer *transfer);

/**
 * Starts what `gdrt_message_recv` does.
 */
gdrt_status gdrt_message_irecv(gdrt_message *message,
                               void *buf,
                               size_t capacity,
                               const struct gdrt_options *options,
                               gdrt_request *out);

/**
 * Drops a claimed message unread, and sets the caller's variable to `GDRT_MESSAGE_NULL`.
 */
gdrt_status gdrt_message_discard(gdrt_message *message);

/**
 * Makes a completion queue.
 */
gdrt_status gdrt_queue_create(struct gdrt_context *context, struct gdrt_queue **out);

/**
 * Gives a request of the same context to the queue, which will report it once, with `user_context`, and free it.
 *
 * Until then it can be cancelled, but not tested or waited for.
 */
gdrt_status gdrt_queue_add(struct gdrt_queue *queue, gdrt_request request, uint64_t user_context);

/**
 * Takes the oldest request that has ended, waiting at most `timeout_ns` for one: 0 polls, `GDRT_FOREVER` blocks.
 *
 * If `found` is set, so is `user_context`, and the call returns that request's outcome. An empty queue is no error
 * until the context is closed and every request has been reported: then it is `GDRT_ERROR_CLOSED`.
 */
gdrt_status gdrt_queue_next(struct gdrt_queue *queue,
                            uint64_t timeout_ns,
                            bool *found,
                            uint64_t *user_context,
                            struct gdrt_transfer *transfer);

/**
 * A descriptor for `poll` or `epoll` that is readable while the queue holds a request, or -1 if `queue` is NULL.
 *
 * Do not read or close it: call `gdrt_queue_next` until that finds nothing. It stays readable once that call has
 * only `GDRT_ERROR_CLOSED` to give.
 */
int gdrt_queue_fd(struct gdrt_queue *queue);

/**
 * Frees the queue. Requests that it had not reported can be tested and waited for again. NULL is ignored.
 */
void gdrt_queue_destroy(struct gdrt_queue *queue);

/**
 * Starts a send. The buffer must stay unchanged until the request has ended.
 *
 * An argument, buffer or stream that cannot be used fails here, as it does in `gdrt_irecv`; whatever goes wrong with
 * the transfer is the request's outcome.
 */
gdrt_status gdrt_isend(struct gdrt_endpoint *endpoint,
                       const void *buf,
                       size_t len,
                       uint64_t tag,
                       const struct gdrt_options *options,
                       gdrt_request *out);

/**
 * Starts a receive. The buffer must stay allocated and unused until the request has ended.
 */
gdrt_status gdrt_irecv(struct gdrt_endpoint *endpoint,
                       void *buf,
                       size_t capacity,
                       uint64_t tag,
                       const struct gdrt_options *options,
                       gdrt_request *out);

/**
 * Makes progress and sets `done`. If the request has ended, it does what `gdrt_wait` would.
 */
gdrt_status gdrt_test(gdrt_request *request, bool *done, struct gdrt_transfer *transfer);

/**
 * Waits until the request has ended, frees it, and returns its outcome. One thread at a time may wait for it.
 */
gdrt_status gdrt_wait(gdrt_request *request, struct gdrt_transfer *transfer);

/**
 * Waits until one of `count` requests has ended, sets `index` to its place, and does what `gdrt_wait` would.
 *
 * If none was freed, because all are null or the call itself failed, `index` is `count`.
 */
gdrt_status gdrt_wait_any(gdrt_request *requests, size_t count, size_t *index, struct gdrt_transfer *transfer);

/**
 * Waits until all of `count` requests have ended, even if some fail, and returns the first failure in the array.
 *
 * `transfers` is NULL or has `count` elements, of which only the first needs `GDRT_INIT`; each gets its own status.
 * If a request is stale, none is waited for.
 */
gdrt_status gdrt_wait_all(gdrt_request *requests, size_t count, struct gdrt_transfer *transfers);

/**
 * Asks for the request to end with `GDRT_ERROR_CANCELLED`. Another thread may be waiting for it.
 *
 * Pass a copy then, since the wait clears its variable. The request still has to be waited for. After a match it runs
 * to its end regardless, so look at its outcome.
 */
gdrt_status gdrt_cancel(gdrt_request request);

/**
 * Lets peers get from a buffer, and if it is `writable`, put into it. It sets `key`, which they need for that.
 *
 * The buffer must stay allocated until `gdrt_region_destroy`. Gets and puts do not wait for your kernels, so tell a peer of
 * new contents only once they are there. It loads the library's kernels, for which the driver may wait for running ones.
 */
gdrt_status gdrt_expose(struct gdrt_context *context,
                        void *buf,
                        size_t len,
                        bool writable,
                        struct gdrt_key *key,
                        struct gdrt_region **out);

/**
 * Refuses new gets and puts, and waits for those whose bytes are moving. From its return on, no peer reads or writes
 * the buffer. NULL is ignored.
 */
void gdrt_region_destroy(struct gdrt_region *region);

/**
 * Fills a buffer from the peer's region that has `key`, from `offset` bytes into that on.
 *
 * Of the options, `send_layout` picks the region's bytes, counted from `offset`, and `recv_layout` the buffer's. Both
 * sides must have as many. A wrong, stale or read-only key, and bytes outside the region, give
 * `GDRT_ERROR_INVALID_ARGUMENT` before any byte moves.
 */
gdrt_status gdrt_get(struct gdrt_endpoint *endpoint,
                     const struct gdrt_key *key,
                     size_t offset,
                     void *buf,
                     size_t len,
                     const struct gdrt_options *options,
                     struct gdrt_transfer *transfer);

/**
 * Writes a buffer into the peer's region that has `key`. On return the bytes are in place.
 *
 * It is like `gdrt_get`, but `send_layout` picks the buffer's bytes, and `recv_layout` the region's.
 */
gdrt_status gdrt_put(struct gdrt_endpoint *endpoint,
                     const struct gdrt_key *key,
                     size_t offset,
                     const void *buf,
                     size_t len,
                     const struct gdrt_options *options,
                     struct gdrt_transfer *transfer);

/**
 * Starts a `gdrt_get`. The buffer must stay allocated and unused until the request has ended.
 */
gdrt_status gdrt_iget(struct gdrt_endpoint *endpoint,
                      const struct gdrt_key *key,
                      size_t offset,
                      void *buf,
                      size_t len,
                      const struct gdrt_options *options,
                      gdrt_request *out);

/**
 * Starts a `gdrt_put`. The buffer must stay unchanged until the request has ended.
 */
gdrt_status gdrt_iput(struct gdrt_endpoint *endpoint,
                      const struct gdrt_key *key,
                      size_t offset,
                      const void *buf,
                      size_t len,
                      const struct gdrt_options *options,
                      gdrt_request *out);

/**
 * Opens the sending end of a channel, and returns at once. It matches the peer's `gdrt_recv_channel` with the same
 * tag, and never an ordinary receive. Of the options, the time-out limits the wait for that match.
 *
 * The buffer must be in device memory. It must stay allocated until the channel is destroyed, and for as long as a
 * step is queued or a graph that holds one may be launched.
 */
gdrt_status gdrt_send_channel(struct gdrt_endpoint *endpoint,
                              const void *buf,
                              size_t len,
                              uint64_t tag,
                              const struct gdrt_options *options,
                              gdrt_channel *out);

/**
 * Opens the receiving end of a channel, as `gdrt_send_channel` does the other. Both ends must have the same `len`,
 * which for an end with a layout is that of the layout.
 */
gdrt_status gdrt_recv_channel(struct gdrt_endpoint *endpoint,
                              void *buf,
                              size_t len,
                              uint64_t tag,
                              const struct gdrt_options *options,
                              gdrt_channel *out);

/**
 * Waits until the peer has opened its end, and reports how every step will travel.
 *
 * It gives the error of a channel that could not be opened or matched, which must still be destroyed.
 */
gdrt_status gdrt_channel_matched(gdrt_channel channel, struct gdrt_transfer *transfer);

/**
 * Enqueues one step on `stream`, a `cudaStream_t` or `CUstream`, which may be capturing a graph. The first call waits
 * for the match. Any call outside a capture first waits for this context's ordinary device transfers whose bytes are
 * already moving.
 *
 * A send step waits only until the previous message has been taken. A receive step waits for its message.
 * Outside graphs, the steps of one end run in the order of these calls, on whichever streams.
 */
gdrt_status gdrt_channel_start(gdrt_channel channel, void *stream);

/**
 * As `gdrt_channel_start` for each of `count` channels, but up to eight share a launch, which is most of what a short
 * step costs. Those that are `GDRT_CHANNEL_NULL` are skipped.
 *
 * The sends go first, so a receive may have the buffer of a send. Otherwise the steps run in no particular order, and a
 * send may wait until all can go. The channels must be distinct, and of one context and GPU. After `GDRT_ERROR_CUDA`
 * all are closed, and after any other error none has been started.
 */
gdrt_status gdrt_channel_start_all(const gdrt_channel *channels, size_t count, void *stream);

/**
 * Sets `steps`, which may be NULL, to the number of steps that have moved their message. It does not wait.
 *
 * It fails, and gives 0, once a step has been skipped because of a dead peer or a close. Such a step leaves the
 * buffer as it was and the stream goes on, so call this after synchronising and before trusting the results.
 */
gdrt_status gdrt_channel_check(gdrt_channel channel, uint64_t *steps);

/**
 * Gives up the channel, and sets the caller's variable to `GDRT_CHANNEL_NULL`, which is itself ignored.
 *
 * It does not wait for queued steps. They and graphs keep the channel open, and go on using its buffer.
 */
gdrt_status gdrt_channel_destroy(gdrt_channel *channel);

/**
 * Enqueues a send of device memory on `stream`, a `cudaStream_t` or `CUstream`, and returns at once. Any receive can
 * match it. Earlier work on the stream may write the buffer, and so may later work.
 *
 * The buffer must stay allocated until the request has ended. A stream that is capturing a graph is an error, and so
 * is going past `GDRT_LANDING_LIMIT` bytes of such sends and receives at a time.
 */
gdrt_status gdrt_enqueue_send(struct gdrt_endpoint *endpoint,
                              const void *buf,
                              size_t len,
                              uint64_t tag,
                              void *stream,
                              const struct gdrt_options *options,
                              gdrt_request *out);

/**
 * Enqueues a receive into device memory, as `gdrt_enqueue_send` does a send. Any send can match it, and later work on
 * the stream waits for the message.
 *
 * A receive that fails, times out or is cancelled lets the stream go on without one, so look at its outcome.
 */
gdrt_status gdrt_enqueue_recv(struct gdrt_endpoint *endpoint,
                              void *buf,
                              size_t capacity,
                              uint64_t tag,
                              void *stream,
                              const struct gdrt_options *options,
                              gdrt_request *out);

/**
 * Sets a halo exchange up, and waits until all neighbours have too. Ranks with several open them in the same order.
 *
 * `grid` has `len` bytes, in elements of `element` bytes. For each of the `dimensions`, `shape` has its length with the
 * halo, and `widths` how many layers at each end are halo. `neighbours` has two for each, as `gdrt_world_neighbours`
 * gives them. One rank may be several neighbours, or its own. The grid must stay allocated as a channel's buffer must.
 */
gdrt_status gdrt_halo_open(struct gdrt_context *context,
                           void *grid,
                           size_t len,
                           size_t element,
                           size_t dimensions,
                           const size_t *shape,
                           const size_t *widths,
                           struct gdrt_endpoint *const *neighbours,
                           struct gdrt_halo **out);

/**
 * Exchanges all faces after the work that is on `stream`, a `cudaStream_t` or `CUstream`, and waits for that.
 */
gdrt_status gdrt_halo_exchange(struct gdrt_halo *halo, void *stream);

/**
 * Enqueues one exchange on `stream`, which may be capturing a graph. Later work there sees the new halo.
 */
gdrt_status gdrt_halo_start(struct gdrt_halo *halo, void *stream);

/**
 * Fails if an exchange has gone without a face, because a neighbour has died or closed. The stream goes on in that
 * case, so call this after synchronising and before trusting the results.
 */
gdrt_status gdrt_halo_check(struct gdrt_halo *halo);

/**
 * Frees the halo exchange. Queued exchanges and graphs keep its channels open, and go on using the grid. NULL is ignored.
 */
void gdrt_halo_destroy(struct gdrt_halo *halo);

/**
 * Sends the whole process's log to `callback`, or to standard error again if that is NULL.
 *
 * On return the previous callback is no longer running.
 */
gdrt_status gdrt_set_log_callback(gdrt_log_callback callback, void *user);

/**
 * Sets the whole process's log level, overriding the `GDRT_LOG` variable.
 */
gdrt_status gdrt_set_log_level(gdrt_log_level level);

/**
 * Allocates `len` bytes, on `device` or `GDRT_HOST`, that peers and network cards can always reach in one copy.
 *
 * Host memory starts as zeros; device memory's contents are unspecified.
 */
gdrt_status gdrt_alloc(struct gdrt_context *context, int device, size_t len, void **out);

/**
 * Frees what `gdrt_alloc` gave, and has peers unmap it. No transfer may be using it. A NULL `buf` is ignored.
 *
 * Free device memory only once your kernels are done with it, since it may go to the next allocation.
 */
gdrt_status gdrt_free(struct gdrt_context *context, void *buf);

/**
 * Lets network cards keep the buffer registered between messages. It is never required.
 *
 * Host memory must then stay mapped until `gdrt_release` or the context's end. Device memory stays registered anyway;
 * for it this only pays the cost ahead of time.
 */
gdrt_status gdrt_register(struct gdrt_context *context, const void *buf, size_t len);

/**
 * Undoes `gdrt_register`, has every peer unmap the allocations that the buffer lies in, and waits until they have.
 *
 * Call it before freeing device memory that was sent or received. Without it the library notices the free within a
 * quarter of a second, and the memory returns then. It fails while a transfer is using such a mapping.
 */
gdrt_status gdrt_release(struct gdrt_context *context, const void *buf, size_t len);

/**
 * Pays now what the first message between `device`, or `GDRT_HOST`, and this peer would pay.
 *
 * The peer need not call anything.
 */
gdrt_status gdrt_warm_up(struct gdrt_endpoint *endpoint, int device);

/**
 * A path's name, such as "cuda-ipc"; else "none" or "unknown". The text of this and the next calls is static.
 */
const char *gdrt_path_name(gdrt_path path);

/**
 * A link's name, such as "shm"; else "none" or "unknown".
 */
const char *gdrt_link_name(gdrt_link link);

/**
 * A method's name, such as "eager"; else "none" or "unknown".
 */
const char *gdrt_method_name(gdrt_method method);

/**
 * A copier's name, such as "copy-engine"; else "none" or "unknown".
 */
const char *gdrt_copier_name(gdrt_copier copier);

/**
 * A reason's name, such as "shared-gpu"; else "none" or "unknown".
 */
const char *gdrt_reason_name(gdrt_reason reason);

/**
 * A reason in words, to follow "because"; else "".
 */
const char *gdrt_reason_cause(gdrt_reason reason);

/**
 * What to change to get the path that was passed over; "" if nothing can be.
 */
const char *gdrt_reason_remedy(gdrt_reason reason);

/**
 * Tells which path the buffer would take to one of the same kind at the peer, and why not the others.
 *
 * `explanation` may be NULL. `text` gets the same in several lines, with remedies, cut to `capacity` as by
 * `snprintf`. For a device buffer it first settles what `gdrt_warm_up` would, giving the peer a second to answer.
 */
gdrt_status gdrt_explain(struct gdrt_endpoint *endpoint,
                         const void *buf,
                         size_t len,
                         struct gdrt_explanation *explanation,
                         char *text,
                         size_t capacity);

/**
 * As `gdrt_explain`, for a send with `layout`, which may be NULL.
 */
gdrt_status gdrt_explain_layout(struct gdrt_endpoint *endpoint,
                                const void *buf,
                                size_t len,
                                const struct gdrt_layout *layout,
                                struct gdrt_explanation *explanation,
                                char *text,
                                size_t capacity);

/**
 * Gives a snapshot of the context's counters.
 */
gdrt_status gdrt_context_counters(struct gdrt_context *context, struct gdrt_counters *out);

/**
 * The same for the messages of a world's collectives, which the context's own counters leave out.
 */
gdrt_status gdrt_world_counters(struct gdrt_world *world, struct gdrt_counters *out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GDRTRANSPORT_H */
