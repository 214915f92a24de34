/* Compiles good and bad sources from plain C, and prints the outcomes for
 * compile.test. */

#include "ampc-c/ampc.h"

#include <stdio.h>
#include <string.h>

#define STEP(body)                                                             \
  "amp.optimizer @sgd sgd {lr = 0.1}\r\n"                                      \
  "amp.state parameter @w trained_by @sgd : tensor<4xf32>\r\n"                 \
  "func.func @train() -> tensor<f32> {\r\n"                                    \
  "  %w = amp.load @w : tensor<4xf32>\r\n" body "\r\n"                         \
  "  %loss = amp.reduce sum %w [0] : tensor<4xf32> -> tensor<f32>\r\n"         \
  "  return %loss : tensor<f32>\r\n"                                           \
  "}"
#define BAD_OP "%y = amp.reshape %w : tensor<4xf32> -> tensor<5xf32> "

static void show(const char *label, ampc_error *error) {
  printf("%s: %s\n", label, error ? ampc_error_message(error) : "no error");
  ampc_error_destroy(error);
}

static void compile(const char *label, const char *source,
                    const char *options) {
  ampc_program *program = NULL;
  size_t size = source ? strlen(source) : 0;
  show(label, ampc_compile(source, size, "my step.mlir", options, &program));
  ampc_program_destroy(program);
}

static void create(const char *device) {
  ampc_trainer *trainer = NULL;
  show("device", ampc_trainer_create(device, &trainer));
  ampc_trainer_destroy(trainer);
}

static void passNull(void) {
  ampc_verdict status;
  float number = 0;
  compile("source", NULL, "");
  compile("options", "", NULL);
  show("program", ampc_compile("", 0, "", "", NULL));
  show("text", ampc_lower("", 0, "", "", NULL));
  create(NULL);
  show("create", ampc_trainer_create("cpu", NULL));
  show("stream", ampc_trainer_set_stream(NULL, NULL));
  show("bind", ampc_trainer_bind(NULL, "w", NULL));
  show("load", ampc_trainer_load(NULL, NULL));
  show("write", ampc_trainer_write(NULL, "w", &number, sizeof number));
  show("read", ampc_trainer_read(NULL, "w", &number, sizeof number));
  show("step", ampc_trainer_step(NULL, NULL, NULL, 0, NULL, 0));
  show("status", ampc_trainer_verdict(NULL, &status));
  ampc_trainer_unload(NULL, NULL);
  ampc_trainer_refresh(NULL);
  ampc_text_destroy(NULL);
  ampc_random_uniform(0, 0, 0, NULL, 1);
  printf("queries: %zu %zu %d '%s'\n", ampc_program_slot_count(NULL),
         ampc_program_arena_bytes(NULL), ampc_program_slot(NULL, 0) != NULL,
         ampc_error_message(NULL));
}

int main(void) {
  printf("version: %d\n", ampc_api_version() == AMPC_API_VERSION);
  compile("crlf", STEP(""), "");
  compile("bom", "\xEF\xBB\xBF" STEP(""), "");
  compile("latin-1", STEP("// caf\xE9"), "");
  compile("utf-16", "\xFF\xFE\x61", "");
  compile("empty", "", "");
  compile("syntax", STEP("%y = = 1"), "");
  compile("verifier", STEP(BAD_OP), "");
  compile("named", STEP(BAD_OP "loc(\"head/3\"(\"model.py\":12:0))"), "");
  compile("called",
          STEP(BAD_OP "loc(fused[unknown, callsite(\"layer.py\":7:0 at "
                      "\"model.py\":12:0)])"),
          "");
  compile("option", STEP(""), "target=tpu");
  compile("unfinished", STEP(""), "stop-after=amp-fuse");
  create("tpu");
  create("cuda:1x");
  create("cuda");
  passNull();

  /* The size counts, not a terminator. */
  const char *source = STEP("") " trailing bytes";
  char *text = NULL;
  show("lower", ampc_lower(source, strlen(STEP("")), "my step.mlir",
                           "stop-after=amp-fuse", &text));
  if (!text)
    return 1;
  puts(text);
  ampc_text_destroy(text);
  return 0;
}
