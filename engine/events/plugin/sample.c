/* Writes each trap as it happens, and the packets received when the daemon stops, to the file
 * named by SWML_SAMPLE_OUT or to standard output.
 *
 *     cc -shared -fPIC -o sample.so sample.c
 *     swml serve --interface eth1 --plugin sample.so
 *
 * SPDX-License-Identifier: Apache-2.0 */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "swml_plugin.h"

struct sample {
    FILE *out;
    uint64_t events;
    uint64_t rx_packets;
};

const uint32_t swml_plugin_version = SWML_PLUGIN_VERSION;

int swml_plugin_create(void **state)
{
    const char *path = getenv("SWML_SAMPLE_OUT");
    struct sample *sample = calloc(1, sizeof *sample);
    if (!sample)
        return ENOMEM;
    sample->out = path ? fopen(path, "a") : stdout;
    if (!sample->out) {
        int cause = errno;
        free(sample);
        return cause;
    }
    *state = sample;
    return 0;
}

void swml_plugin_report(void *state, const struct swml_event *event)
{
    struct sample *sample = state;
    sample->events++;
    if (strcmp(event->name, "trap") == 0) {
        fprintf(sample->out, "%s\n", event->json);
        fflush(sample->out);
    }
    for (size_t i = 0; i < event->field_count; i++)
        if (strcmp(event->fields[i].name, "rx_packets") == 0)
            sample->rx_packets += event->fields[i].number;
}

void swml_plugin_delete(void *state)
{
    struct sample *sample = state;
    fprintf(sample->out, "%" PRIu64 " events, %" PRIu64 " packets received\n", sample->events,
            sample->rx_packets);
    if (sample->out == stdout)
        fflush(stdout);
    else
        fclose(sample->out);
    free(sample);
}
