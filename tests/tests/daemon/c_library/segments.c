/* Runs the case of reduce-scatter, all-gather or MXFP8 that its argument names. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier,cert-dcl*): glibc asks for it. */
#include <math.h>
#include <sys/mman.h>

#include "ranks.h"

/* A segment ends neither with a packet nor with a group of MXFP8. */
enum { COUNT = 3001, BOTH = 2 * COUNT };

static float inputs[2][BOTH], outputs[2][BOTH];

static void fill(void) {
    for (int at = 0; at < BOTH; at++) {
        inputs[0][at] = (float)(at % 1013) / 8, inputs[1][at] = (float)(at % 37) - 9;
        outputs[0][at] = outputs[1][at] = -1;
    }
}

static float *segment(float *whole, int rank) {
    return &whole[(size_t)rank * COUNT];
}

static void scatter(const void *first, const void *second, void *to_first, void *to_second,
                    swml_type type, swml_op op) {
    swml_call *call;
    OK(swml_reduce_scatter_start(workers[0], first, to_first, COUNT, type, op, &call));
    OK(swml_reduce_scatter(workers[1], second, to_second, COUNT, type, op));
    OK(swml_wait(call));
}

static void gather(const void *first, const void *second, size_t count, swml_type type) {
    swml_call *call;
    OK(swml_allgather_start(workers[0], first, outputs[0], count, type, &call));
    OK(swml_allgather(workers[1], second, outputs[1], count, type));
    OK(swml_wait(call));
}

static void each_rank_gets_its_segment(void) {
    for (uint32_t flags = 0; flags <= SWML_EMBED; flags++) {
        join_with(flags);
        fill();
        scatter(inputs[0], inputs[1], outputs[0], outputs[1], SWML_F32, SWML_AVG);
        for (int at = 0; at < BOTH; at++) {
            CHECK(outputs[at / COUNT][at % COUNT] == (inputs[0][at] + inputs[1][at]) / 2);
            CHECK(outputs[at / COUNT][COUNT + at % COUNT] == -1);
        }

        /* In place, the other rank's segment stays as it is. */
        memcpy(outputs, inputs, sizeof inputs);
        scatter(outputs[0], outputs[1], outputs[0], segment(outputs[1], 1), SWML_F32, SWML_SUM);
        for (int at = 0; at < BOTH; at++) {
            CHECK(outputs[at / COUNT][at] == inputs[0][at] + inputs[1][at]);
            CHECK(outputs[1 - at / COUNT][at] == inputs[1 - at / COUNT][at]);
        }
    }
}

static void every_rank_gets_every_bit(void) {
    /* Arithmetic would change a signalling NaN, a negative zero or a subnormal number. */
    const uint32_t patterns[] = {0x7f800001, 0x80000000, 0xffc12345, 1, 0xfd017d01};
    const struct {
        swml_type type;
        size_t size, count;
    } calls[] = {{SWML_F32, 4, COUNT}, {SWML_F16, 2, COUNT}, {SWML_BF16, 2, 1},
                 {SWML_I32, 4, 0},     {SWML_BYTE, 1, COUNT}, {SWML_BYTE, 1, 1}};
    for (uint32_t flags = 0; flags <= SWML_EMBED; flags++) {
        join_with(flags);
        for (size_t call = 0; call < sizeof calls / sizeof *calls; call++) {
            size_t bytes = calls[call].size * calls[call].count;
            fill();
            memcpy(inputs[1], patterns, sizeof patterns);
            /* Rank 1 gathers in place. */
            char *own = memcpy((char *)outputs[1] + bytes, inputs[1], bytes);
            gather(inputs[0], own, calls[call].count, calls[call].type);
            for (int rank = 0; rank < 2; rank++) {
                const char *output = (const char *)outputs[rank];
                CHECK(memcmp(output, inputs[0], bytes) == 0);
                CHECK(memcmp(output + bytes, inputs[1], bytes) == 0);
                CHECK(outputs[rank][BOTH - 1] == -1 || bytes == sizeof(float) * COUNT);
            }
        }
    }
}

static void allreduce(size_t count, swml_type type) {
    swml_call *call;
    OK(swml_allreduce_start(workers[0], inputs[0], outputs[0], count, type, SWML_SUM, &call));
    OK(swml_allreduce(workers[1], inputs[1], outputs[1], count, type, SWML_SUM));
    OK(swml_wait(call));
}

/* Returns whether the sum was rounded. No value reaches 128, which bounds the error's floor. */
static bool check_rounded(float sum, int at) {
    float error = fabsf(sum - (inputs[0][at] + inputs[1][at]));
    CHECK(error <= 0.14F * (fabsf(inputs[0][at]) + fabsf(inputs[1][at])) + 0x1p-8F);
    return error > 0;
}

static void mxfp8_rounds_within_its_bound(void) {
    join_with(0);
    fill();
    int rounded = 0;
    allreduce(BOTH, SWML_F32_AS_MXFP8);
    for (int at = 0; at < BOTH; at++) {
        rounded += check_rounded(outputs[0][at], at);
        CHECK(outputs[0][at] == outputs[1][at]);
    }
    CHECK(rounded > COUNT);

    rounded = 0;
    scatter(inputs[0], inputs[1], outputs[0], outputs[1], SWML_F32_AS_MXFP8, SWML_SUM);
    for (int at = 0; at < BOTH; at++)
        rounded += check_rounded(outputs[at / COUNT][at % COUNT], at);
    CHECK(rounded > COUNT);

    allreduce(256, SWML_F32_AS_MXFP8);
    for (int at = 0; at < 256; at++)
        CHECK(!check_rounded(outputs[0][at], at));

    inputs[1][40] = INFINITY;
    allreduce(BOTH, SWML_F32_AS_MXFP8);
    for (int at = 0; at < BOTH; at++)
        CHECK(!isnan(outputs[0][at]) == (at / 32 != 1));

    /* In bf16 these are 1 + 2^-7 and 2, and MXFP8 has no room for the small part. */
    static uint16_t halves[BOTH], sums[2][COUNT];
    for (int at = 0; at < BOTH; at++)
        halves[at] = 0x3f81;
    scatter(halves, halves, sums[0], sums[1], SWML_BF16_AS_MXFP8, SWML_SUM);
    for (int at = 0; at < BOTH; at++)
        CHECK(sums[at / COUNT][at % COUNT] == 0x4000);
}

/* Each failure ends the job, so each call gets a new one. */
#define REFUSED(flags, call, phrase) (join_with(flags), FAILS(call, INVALID, phrase))

static void bad_segments_and_types_are_refused(void) {
    float *in = inputs[0], *out = outputs[0];
    REFUSED(0, swml_reduce_scatter(workers[1], in, in, COUNT, SWML_F32, SWML_SUM), "overlap");
    REFUSED(0, swml_allgather(workers[0], out + 1, out, COUNT, SWML_F32), "overlap");
    REFUSED(0, swml_allgather(workers[0], in, out, SIZE_MAX / 2 + 2, SWML_BYTE), "count");
    REFUSED(0, swml_allgather(workers[0], in, out, COUNT, SWML_F32_AS_MXFP8), "");
    REFUSED(0, swml_allgather(workers[0], in, out, COUNT, SWML_F32_AS_BF16), "");
    REFUSED(0, swml_allreduce(workers[0], in, out, COUNT, SWML_BYTE, SWML_SUM), "");
    REFUSED(0, swml_allreduce(workers[0], in, out, COUNT, SWML_F32_AS_MXFP8, SWML_MAX), "");
    REFUSED(0, swml_allreduce(workers[0], in, out, 1, SWML_F32_AS_MXFP8, SWML_MAX), "");

    /* Only the second segment is out of the CPU's reach. */
    const size_t page = 1 << 16;
    char *half = mmap(NULL, 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mprotect(half, page, PROT_READ | PROT_WRITE));
    REFUSED(0, swml_allgather(workers[0], half, half, page, SWML_BYTE), "`output`");

    const uint32_t tofino = SWML_TOFINO_FORMAT;
    REFUSED(tofino, swml_reduce_scatter(workers[0], in, out, 1, SWML_F32, SWML_SUM), "Tofino");
    REFUSED(tofino, swml_allgather(workers[0], in, out, 1, SWML_F32), "Tofino");
}

static void different_patterns_are_a_mismatch(void) {
    swml_call *call;
    for (uint32_t flags = 0; flags <= SWML_EMBED; flags++) {
        join_with(flags);
        OK(swml_allgather_start(workers[0], inputs[0], outputs[0], COUNT, SWML_F32, &call));
        FAILS(swml_reduce_scatter(workers[1], inputs[1], outputs[1], COUNT, SWML_F32, SWML_SUM),
              MISMATCH, "");
        FAILS(swml_wait(call), MISMATCH, "");
    }
}

int main(int argc, char **argv) {
    const struct named_case cases[] = {
        CASE(each_rank_gets_its_segment),        CASE(every_rank_gets_every_bit),
        CASE(mxfp8_rounds_within_its_bound),     CASE(bad_segments_and_types_are_refused),
        CASE(different_patterns_are_a_mismatch), {0},
    };
    return run_case(cases, argc, argv);
}
