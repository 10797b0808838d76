/* The interface between `swml serve --plugin LIB.so` and an event plugin.
 *
 * A plugin defines the four symbols at the end of this file. The daemon calls them from one
 * thread that belongs to the plugin alone. A plugin that blocks delays nothing else, but loses
 * events once it is 4096 behind. docs/reference/events-and-metrics.md lists the events and their fields.
 *
 * SPDX-License-Identifier: Apache-2.0 */
#ifndef SWML_PLUGIN_H
#define SWML_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes when a declaration here does. New events and fields do not change it: skip them. */
#define SWML_PLUGIN_VERSION 1

/* One key of the event's JSON object. */
struct swml_field {
    const char *name;
    const char *text; /* a string, or a list as JSON; NULL for a number or a boolean */
    uint64_t number;
};

/* Everything here is valid only until swml_plugin_report returns. */
struct swml_event {
    const char *name; /* port_data, port_errors, port_wait, trap or fabric_up */
    uint64_t time_ns; /* since the Unix epoch */
    const char *json; /* the line that --events writes, without its newline */
    size_t field_count;
    const struct swml_field *fields;
};

/* Define it as SWML_PLUGIN_VERSION. The daemon refuses any other value. */
extern const uint32_t swml_plugin_version;

/* Called once. Return 0, or another number to stop the daemon from starting. Whatever is stored
 * in *state is passed to the other two functions. */
int swml_plugin_create(void **state);

void swml_plugin_report(void *state, const struct swml_event *event);

/* Called once, after the last event, when the daemon stops. */
void swml_plugin_delete(void *state);

#ifdef __cplusplus
}
#endif

#endif
