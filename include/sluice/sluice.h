/* The C API of sluice, which docs/library.md describes.
 *
 * Zero every struct, and set its `size` to its sizeof. New fields go at the end, so a program works with any later
 * library. An earlier one refuses a field that it does not know, unless that is 0.
 * Strings are UTF-8, and the library copies all that it keeps. */

#ifndef SLUICE_SLUICE_H
#define SLUICE_SLUICE_H

/* NOLINTBEGIN: this header is C. */
#include <stddef.h>
#include <stdint.h>

#define SLUICE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* A function that returns int returns one of these. A later library may add kinds of failure. */
enum {
  SLUICE_OK = 0,
  SLUICE_INVALID_ARGUMENT = 1,
  SLUICE_DEVICE_ERROR = 2,
  SLUICE_LOAD_ERROR = 3, /* the model cannot be fetched or read, is not supported, or does not fit */
  SLUICE_OUT_OF_MEMORY = 4,
  SLUICE_PROMPT_TOO_LONG = 5,
  SLUICE_BUFFER_TOO_SMALL = 6,
  SLUICE_BAD_SETTING = 7 /* there is no such key, or its value has the wrong type */
};

/* Such as "0.1.0". */
SLUICE_API const char* sluice_version(void);

/* Why this thread's last failed call failed. Valid until its next one. */
SLUICE_API const char* sluice_last_error(void);

/* Sends the log to `callback`, which any thread may call and which must not call sluice. Null: standard error. */
enum { SLUICE_LOG_INFO = 0, SLUICE_LOG_WARNING = 1 };
typedef void (*sluice_log_callback)(void* user_data, int32_t level, const char* line);
SLUICE_API void sluice_set_log(sluice_log_callback callback, void* user_data);

/* Models ----------------------------------------------------------------------------------------------------------- */

/* Any number of threads may use one at once. */
typedef struct sluice_model sluice_model;

/* Loads a model with any options of the command line. A setting is "key=value", where the key is a flag without its
 * leading dashes: {"model=model.gguf", "ctx-size=8192", "cpu-moe=on"}. A key alone turns a switch on. */
SLUICE_API int sluice_model_open(const char* const* settings, size_t count, sluice_model** model);

/* The same, but a download fails once `cancelled` returns other than 0, and keeps its bytes for the next try. */
typedef int32_t (*sluice_cancel_callback)(void* user_data);
SLUICE_API int sluice_model_open_cancellable(const char* const* settings, size_t count,
                                             sluice_cancel_callback cancelled, void* user_data, sluice_model** model);

/* The most used options as a struct, whose fields' names are keys too.
 * A field that is 0 or null has the default of the command line's flag. So where 0 is another value of the flag, the
 * field points to the value. */
typedef struct sluice_model_options {
  size_t size;
  const char* path;               /* -m */
  const char* repository;         /* -hf; exactly one of the two */
  const char* chat_template_file; /* --chat-template-file */

  const char* device;           /* --device */
  int32_t threads;              /* -t */
  int32_t context;              /* -c */
  int32_t parallel;             /* -np: replies that run at once; the others wait */
  int32_t no_kv_unified;        /* --no-kv-unified */
  int32_t ubatch_size;          /* -ub */
  int32_t vram_mib;             /* --vram */
  const char* cache_type_k;     /* -ctk */
  const char* cache_type_v;     /* -ctv */
  const int32_t* cache_ram_mib; /* --cache-ram */

  const int32_t* gpu_layers;       /* -ngl */
  int32_t cpu_moe;                 /* --cpu-moe */
  int32_t cpu_moe_layers;          /* -ncmoe */
  const double* resident_experts;  /* --resident-experts, in percent */
  const char* expert_profile;      /* --expert-profile */
  const char* save_expert_profile; /* --save-expert-profile */
  const char* host_experts;        /* --host-experts */
  int32_t adapt_experts;           /* --adapt-experts */

  int32_t draft_min;        /* --draft-min */
  const int32_t* draft_max; /* --draft-max */
  const char* draft;        /* --draft */
  const char* draft_path;   /* -md */

  int32_t texture_weights;   /* --texture-weights */
  const char* expert_stages; /* --expert-stages */
  const char* disable;       /* --disable; null: $SLUICE_DISABLE */
} sluice_model_options;

SLUICE_API int sluice_model_load(const sluice_model_options* options, sluice_model** model);

/* Its replies stay usable, and its memory is freed with the last of them. Null is allowed. */
SLUICE_API void sluice_model_free(sluice_model* model);

/* The strings last as long as the model. */
typedef struct sluice_model_info {
  size_t size;
  const char* name;
  const char* family;
  const char* device;
  int32_t vocabulary; /* the logits of one position */
  int32_t context;    /* tokens of a prompt and its reply together, at most */
  int32_t dimensions; /* of an embedding model's vectors, and otherwise 0 */
  int32_t reranks;    /* whether it is a reranker */
  size_t max_images;  /* in a conversation; 0 if the model cannot see */
} sluice_model_info;

SLUICE_API int sluice_model_get_info(const sluice_model* model, sluice_model_info* info);

/* Tokens and logits ------------------------------------------------------------------------------------------------ */

enum {
  SLUICE_ADD_SPECIAL = 1, /* add BOS and EOS where the model does */
  SLUICE_SPECIAL_TEXT = 2 /* a control token and its spelling, such as <|im_end|>, stand for each other */
};

/* These two set their last argument to the size of the result, even when they return SLUICE_BUFFER_TOO_SMALL.
 * No NUL is read or written. */
SLUICE_API int sluice_tokenize(const sluice_model* model, const char* text, size_t length, uint32_t flags,
                               int32_t* tokens, size_t capacity, size_t* count);
SLUICE_API int sluice_detokenize(const sluice_model* model, const int32_t* tokens, size_t count, uint32_t flags,
                                 char* text, size_t capacity, size_t* length);

/* Writes the logits of the positions from `first` on, as [count - first, vocabulary]. `capacity` counts floats. */
SLUICE_API int sluice_logits(sluice_model* model, const int32_t* tokens, size_t count, size_t first, float* logits,
                             size_t capacity);

/* Embeddings and reranking ----------------------------------------------------------------------------------------- */

/* Writes the texts' vectors, as [count, dimensions]. With 0 for `dimensions` they are whole; fewer keeps the start of
 * each, before it is normalized. `capacity` counts floats. If any text is too long, none is computed. */
SLUICE_API int sluice_embed(sluice_model* model, const char* const* texts, size_t count, int32_t dimensions,
                            float* vectors, size_t capacity);

/* Writes a score for each document, in their order. The higher, the better it answers the query. */
SLUICE_API int sluice_rerank(sluice_model* model, const char* query, const char* const* documents, size_t count,
                             float* scores);

/* Replies ---------------------------------------------------------------------------------------------------------- */

/* It is generated in the background, whether or not it is read. One thread at a time may read it. */
typedef struct sluice_reply sluice_reply;

/* Fill it with sluice_reply_options_init, then change what you will. */
typedef struct sluice_reply_options {
  size_t size;
  int32_t max_tokens; /* -1: until the reply ends or the context is full */
  float temperature;
  int32_t top_k;
  float top_p, min_p;
  float repeat_penalty, frequency_penalty, presence_penalty;
  int32_t repeat_last_n;
  int32_t ignore_eos;
  int64_t seed;            /* -1: a random one for each reply */
  const char* const* stop; /* the reply ends before any of these texts */
  size_t stop_count;
  const char* const* settings; /* any sampling options, as "key=value"; they lie over the fields above */
  size_t setting_count;
  const int32_t* top_logprobs; /* if not null, sluice_reply_get_logprobs gives this many likeliest tokens */
} sluice_reply_options;

/* The model's own settings. `size` is sizeof *options. */
SLUICE_API int sluice_reply_options_init(const sluice_model* model, sluice_reply_options* options, size_t size);

typedef struct sluice_tool {
  size_t size;
  const char* name;
  const char* description; /* optional */
  const char* parameters;  /* optional: a JSON schema */
  int64_t strict;          /* a keyword that cannot be enforced fails the call, and is not relaxed with a warning */
} sluice_tool;

typedef struct sluice_tool_call {
  size_t size;
  const char* id; /* optional, and yours to choose */
  const char* name;
  const char* arguments; /* a JSON object */
} sluice_tool_call;

typedef struct sluice_image {
  size_t size;
  const void* data; /* the bytes of a JPEG, PNG or WebP file */
  size_t length;
  size_t offset; /* the bytes of its message's content that come before it */
} sluice_image;

typedef struct sluice_message {
  size_t size;
  const char* role; /* system, developer, user, assistant or tool */
  const char* content;
  const char* reasoning;              /* optional, of the assistant */
  const sluice_tool_call* tool_calls; /* optional, of the assistant */
  size_t tool_call_count;
  const char* tool_call_id;   /* of a tool: the call that it answers */
  const sluice_image* images; /* optional, of the user or a tool; by ascending offset */
  size_t image_count;
  const char* name; /* optional: the speaker's, or the tool's where no tool_call_id tells it */
  int64_t is_error; /* of a tool: the call failed */
} sluice_message;

/* All but the messages is optional. */
typedef struct sluice_conversation {
  size_t size;
  const sluice_message* messages; /* a last message of the assistant's is continued */
  size_t message_count;
  const sluice_tool* tools;
  size_t tool_count;
  const char* tool_choice;         /* auto, none, required, or a tool's name */
  const char* json_schema;         /* which the reply's text will fit */
  const char* reasoning_effort;    /* none, minimal, low, medium, high, xhigh or max */
  const char* template_kwargs;     /* a JSON object of variables for the chat template */
  const int32_t* reasoning_budget; /* tokens of reasoning at most */
} sluice_conversation;

/* These start a reply, through the chat template or to bare tokens. Null options are the model's own. */
SLUICE_API int sluice_chat(sluice_model* model, const sluice_conversation* conversation,
                           const sluice_reply_options* options, sluice_reply** reply);
SLUICE_API int sluice_generate(sluice_model* model, const int32_t* tokens, size_t count,
                               const sluice_reply_options* options, sluice_reply** reply);

/* Skip a kind that you do not know. */
enum {
  SLUICE_EVENT_NONE = 0, /* the timeout passed */
  SLUICE_EVENT_END = 1,  /* and so is every later one */
  SLUICE_EVENT_TEXT = 2,
  SLUICE_EVENT_REASONING = 3,
  SLUICE_EVENT_TOOL_CALL = 4,     /* a call begins, and the text is its whole name */
  SLUICE_EVENT_TOOL_ARGUMENTS = 5 /* the pieces after a call join into one JSON object, unless the call breaks off */
};

typedef struct sluice_event {
  size_t size;
  int32_t kind;
  const char* text; /* whole UTF-8 characters, then a NUL; valid until the next event */
  size_t length;
} sluice_event;

/* Waits at most `timeout_ms` for the next piece of the reply, or with -1 for as long as it takes. */
SLUICE_API int sluice_reply_next(sluice_reply* reply, int32_t timeout_ms, sluice_event* event);

/* Any thread may call this. What has been generated can still be read, and then the reply ends. */
SLUICE_API void sluice_reply_cancel(sluice_reply* reply);

enum {
  SLUICE_FINISH_NONE = 0,   /* not yet */
  SLUICE_FINISH_STOP = 1,   /* the model ended it, or a stop text did */
  SLUICE_FINISH_LENGTH = 2, /* a limit ended it, or its last tool call broke off and must not be run */
  SLUICE_FINISH_CANCELLED = 3
};

typedef struct sluice_reply_info {
  size_t size;
  int32_t finish;
  int32_t prompt_tokens;
  int32_t cached_tokens;    /* of the prompt */
  int32_t generated_tokens; /* so far, with the one that ended the reply */
  const int32_t* tokens;    /* those; valid until the next event */
  int64_t seed;             /* which gives this reply again */
} sluice_reply_info;

SLUICE_API int sluice_reply_get_info(const sluice_reply* reply, sluice_reply_info* info);

/* The log-probability of generated token `index` under the model's own distribution, and then those of the
 * top_logprobs likeliest tokens in its place, likeliest first. `capacity` counts the items of each array. */
SLUICE_API int sluice_reply_get_logprobs(const sluice_reply* reply, size_t index, int32_t* tokens, float* logprobs,
                                         size_t capacity, size_t* count);

/* Cancels it, if need be. Null is allowed. */
SLUICE_API void sluice_reply_free(sluice_reply* reply);

/* The GQA operator, which docs/gqa.md describes -------------------------------------------------------------------- */

enum { SLUICE_F16 = 0, SLUICE_BF16 = 1 };

/* Pointers are to memory of the current CUDA device, and tensors are aligned to 16 bytes.
 * An optional one may be null. */
typedef struct sluice_gqa_args {
  size_t size;   /* sizeof this struct */
  int32_t dtype; /* SLUICE_F16 or SLUICE_BF16: of every tensor but lengths and ids */
  int32_t batch, tokens, heads, kv_heads, head_size;
  int32_t past_capacity, present_capacity;
  int32_t window; /* keys a query sees, its own included; 0: all */
  int32_t rotary_size, rotary_interleaved;
  float scale, softcap, norm_epsilon; /* scale 0: 1/sqrt(head_size); softcap 0: none */
  const void *q, *k, *v;              /* [batch, tokens, heads, head_size]; k and v null: q is packed QKV */
  const void *past_k, *past_v;        /* optional, [batch, kv_heads, past_capacity, head_size]; may be the present */
  void *present_k, *present_v;        /* [batch, kv_heads, present_capacity, head_size] */
  const int32_t *past_lengths, *total_lengths; /* [batch]; new tokens beyond total - past are padding */
  const int64_t* position_ids;                 /* optional, [batch, tokens] */
  const void *cos, *sin;                       /* optional, [positions, rotary_size / 2] */
  const void *q_norm, *k_norm;                 /* optional, [head_size] */
  void* out;                                   /* [batch, tokens, heads, head_size] */
  void* workspace;
  size_t workspace_size;
  void* stream; /* cudaStream_t */
} sluice_gqa_args;

/* Depends on the shapes alone. 0 if they are invalid. */
SLUICE_API size_t sluice_gqa_workspace_size(const sluice_gqa_args* args);

/* Queues grouped-query attention on the stream. Returns SLUICE_OK, or an error that sluice_last_error() explains. */
SLUICE_API int sluice_gqa(const sluice_gqa_args* args);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
