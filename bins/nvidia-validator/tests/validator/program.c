/* Stands in for any of NVIDIA's programs. It prints how it was started. As nvidia-smi it fails if /broken exists,
   warns if /damaged does, finds no GPU if /empty does, and like 535 has no --version.
   It runs on for as long as /stays exists. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int has(const char *file) { return access(file, F_OK) == 0; }

static int say(const char *text, int status) {
    puts(text);
    return status;
}

int main(int count, char **arguments, char **variables) {
    const char *option = count > 1 ? arguments[1] : "";
    if (has("/broken")) return say("Driver/library version mismatch", 18);
    if (strcmp(option, "--version") == 0) return say("ERROR: Option --version is not recognized.", 255);
    if (has("/empty")) return say("No devices were found", 6);
    if (has("/damaged")) return say("WARNING: infoROM is corrupted at gpu 0000:01:00.0", 14);
    for (int i = 0; i < count; i++) printf("%s%c", arguments[i], i + 1 < count ? ' ' : '\n');
    for (; *variables; variables++) puts(*variables);
    FILE *parameters = fopen("/proc/driver/nvidia/params", "r");
    for (int byte; parameters && (byte = getc(parameters)) != EOF;) putchar(byte);
    for (fflush(stdout); has("/stays");) usleep(20000);
    return 0;
}
