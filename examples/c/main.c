// Calls two exported models from one program: an encoder with symbolic lengths, and a tracker with state.
// It prints a checksum of each result's bits, as models.py does.

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "encoder.h"
#include "tracker.h"

enum { VOCABULARY = 100, MAX_LENGTH = 32, MAX_BATCH = 3, WIDTH = 64 };

static void fail(const char *message) {
    fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

// 32-bit FNV-1a.
static uint32_t checksum(const float *values, int64_t count) {
    const unsigned char *bytes = (const unsigned char *)values;
    uint32_t result = 0x811C9DC5;
    for (size_t i = 0; i < (size_t)count * sizeof(float); i++) result = (result ^ bytes[i]) * 0x01000193;
    return result;
}

static void encode_and_track(encoder_model *encoder, tracker_model *tracker, int64_t batch, int64_t seq) {
    int64_t ids[MAX_BATCH * MAX_LENGTH];
    for (int64_t i = 0; i < batch * seq; i++) ids[i] = i * 7 % VOCABULARY;

    // The size of an output depends on the lengths, so ask for it.
    encoder_error error;
    encoder_lengths lengths = {.batch = batch, .seq = seq};
    encoder_shapes shapes;
    if (encoder_output_shapes(&lengths, &shapes, &error) != ENCODER_OK) fail(error.message);
    int64_t count = shapes.vectors.count;
    float *vectors = malloc((size_t)count * sizeof(float));
    if (vectors == NULL) fail("out of memory");

    encoder_inputs inputs = {.ids = {ids, batch * seq}};
    encoder_outputs outputs = {.vectors = {vectors, count}};
    if (encoder_run(encoder, &lengths, &inputs, &outputs, &error) != ENCODER_OK) fail(error.message);

    float mean[WIDTH];
    tracker_error track_error;
    tracker_lengths rows = {.rows = shapes.vectors.shape[0]};
    tracker_inputs batch_in = {.vectors = {vectors, count}};
    tracker_outputs mean_out = {.mean = {mean, WIDTH}};
    if (tracker_run(tracker, &rows, &batch_in, &mean_out, &track_error) != TRACKER_OK) fail(track_error.message);

    printf("%" PRId64 " x %" PRId64 ": vectors %08" PRIx32 ", mean %08" PRIx32 "\n", batch, seq,
           checksum(vectors, count), checksum(mean, WIDTH));
    free(vectors);
}

// A bad call returns a status and a message, and the model stays usable.
static void show_refusal(encoder_model *encoder, int64_t id, int64_t seq) {
    int64_t ids[MAX_LENGTH + 1] = {id};
    float vector[WIDTH];
    encoder_error error;
    encoder_lengths lengths = {.batch = 1, .seq = seq};
    encoder_inputs inputs = {.ids = {ids, seq}};
    encoder_outputs outputs = {.vectors = {vector, WIDTH}};
    if (encoder_run(encoder, &lengths, &inputs, &outputs, &error) != ENCODER_OK) printf("refused: %s\n", error.message);
}

int main(void) {
    encoder_model *encoder;
    encoder_error error;
    if (encoder_open("build/encoder.weights", 2, &encoder, &error) != ENCODER_OK) fail(error.message);
    tracker_model *tracker;
    tracker_error track_error;
    if (tracker_open("build/tracker.weights", 1, &tracker, &track_error) != TRACKER_OK) fail(track_error.message);

    encode_and_track(encoder, tracker, 1, 5);
    encode_and_track(encoder, tracker, 3, 32);
    if (encoder_set_threads(encoder, 3, &error) != ENCODER_OK) fail(error.message);
    encode_and_track(encoder, tracker, 2, 17);

    tracker_states states;
    if (tracker_get_states(tracker, &states, &track_error) != TRACKER_OK) fail(track_error.message);
    printf("seen: %" PRId64 "\n", *states.seen.data);

    show_refusal(encoder, VOCABULARY, 1);
    show_refusal(encoder, 0, MAX_LENGTH + 1);

    tracker_close(tracker);
    encoder_close(encoder);
    return EXIT_SUCCESS;
}
