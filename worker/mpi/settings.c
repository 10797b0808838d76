#include "settings.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_MIN_BYTES "16384"

/* A blank variable counts as unset. */
static const char *variable(const char *name, const char *otherwise) {
    const char *text = getenv(name);
    return text && text[strspn(text, " \t")] ? text : otherwise;
}

const char *read_settings(struct settings *settings) {
    const char *embed = variable("SWML_EMBED", "0");
    char *end;
    errno = 0;
    settings->min_bytes = strtoll(variable("SWML_MPI_MIN_BYTES", DEFAULT_MIN_BYTES), &end, 10);
    if (errno || *end || settings->min_bytes < 0)
        return "SWML_MPI_MIN_BYTES must be a number of bytes without a unit, such as 65536";
    if (strcmp(embed, "0") && strcmp(embed, "1"))
        return "SWML_EMBED must be 0 or 1";
    settings->embeds = *embed == '1';
    settings->has_controller = variable("SWML_CONTROLLER", NULL) != NULL;
    return NULL;
}

const char *job_prefix(void) {
    return variable("SWML_JOB", "mpi");
}
